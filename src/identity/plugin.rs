//! A kubeconfig's exec plugin: a program that prints the node's token or certificate.
//!
//! kube reads a plugin's settings. It runs one only inside its own client, and with no limit on time or output.

use std::{process::Stdio, time::Duration};

use jiff::Timestamp;
use kube::config::{Cluster, ExecAuthCluster, ExecConfig, ExecInteractiveMode};
use serde::Deserialize;
use serde_json::json;
use tokio::{
    io::{AsyncRead, AsyncReadExt},
    process::Command,
    time::timeout,
};

use super::CredentialError;

const VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];
const TIME_LIMIT: Duration = Duration::from_secs(60);
const OUTPUT_LIMIT: u64 = 1 << 20;

/// The program, and what it is told.
#[derive(Clone, PartialEq)]
pub struct Plugin {
    command: String,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
    api_version: String,
}

/// What a plugin has printed. A field that it left out is empty.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PluginOutput {
    pub token: String,
    pub client_certificate_data: String,
    pub client_key_data: String,
    pub expiration_timestamp: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecCredential {
    api_version: String,
    status: PluginOutput,
}

async fn read_limited(stream: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream {
        stream.take(OUTPUT_LIMIT).read_to_end(&mut bytes).await?;
    }
    Ok(bytes)
}

impl Plugin {
    /// Checks the user's `exec` section.
    pub fn of(exec: ExecConfig, cluster: &Cluster) -> Result<Self, CredentialError> {
        let command = exec.command.filter(|command| !command.is_empty());
        let command = command.ok_or(CredentialError::BadPlugin("it has no command"))?;
        let api_version = exec.api_version.filter(|version| VERSIONS.contains(&&**version));
        let api_version = api_version
            .ok_or(CredentialError::BadPlugin("apiVersion must be client.authentication.k8s.io/v1 or v1beta1"))?;
        if exec.interactive_mode == Some(ExecInteractiveMode::Always) {
            return Err(CredentialError::BadPlugin("interactiveMode is Always, and the hub has no terminal"));
        }
        let mut request = json!({"apiVersion": api_version, "kind": "ExecCredential", "spec": {"interactive": false}});
        if exec.provide_cluster_info {
            let cluster = ExecAuthCluster::try_from(cluster).map_err(|_| CredentialError::UnusableAuthority)?;
            request["spec"]["cluster"] = json!(cluster);
        }
        let given = exec.env.into_iter().flatten();
        let given = given.filter_map(|mut variable| Some((variable.remove("name")?, variable.remove("value")?)));
        let variables = given.chain([("KUBERNETES_EXEC_INFO".into(), request.to_string())]).collect();
        Ok(Self { command, arguments: exec.args.unwrap_or_default(), variables, api_version })
    }

    /// Runs the program once. An error has the last line of its standard error, and never any of its output.
    pub async fn run(&self) -> Result<PluginOutput, CredentialError> {
        let failed = |cause: String| CredentialError::PluginFailed(self.command.clone(), cause);
        let ended = timeout(TIME_LIMIT, self.output()).await.map_err(|_| failed("it has hung".into()))?;
        let (status, output, errors) = ended.map_err(|error| failed(error.to_string()))?;
        if !status.success() {
            let errors = String::from_utf8_lossy(&errors);
            return Err(failed(format!("{status}: {:.200}", errors.trim().lines().last().unwrap_or_default())));
        }
        match serde_json::from_slice::<ExecCredential>(&output) {
            Ok(printed) if printed.api_version == self.api_version => Ok(printed.status),
            _ => Err(failed(format!("it has printed no ExecCredential of {}", self.api_version))),
        }
    }

    async fn output(&self) -> std::io::Result<(std::process::ExitStatus, Vec<u8>, Vec<u8>)> {
        let mut command = Command::new(&self.command);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn()?;
        let (output, errors) = tokio::try_join!(read_limited(child.stdout.take()), read_limited(child.stderr.take()))?;
        Ok((child.wait().await?, output, errors))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;

    fn plugin(exec: Value) -> Result<Plugin, CredentialError> {
        let cluster = Cluster { server: Some("https://cloud".into()), ..Cluster::default() };
        Plugin::of(serde_json::from_value(exec).unwrap(), &cluster)
    }

    async fn run(script: &str) -> Result<String, String> {
        let exec = json!({"apiVersion": VERSIONS[0], "command": "sh", "args": ["-c", script], "provideClusterInfo": true,
            "env": [{"name": "GIVEN", "value": "given"}]});
        plugin(exec).unwrap().run().await.map(|output| output.token).map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_plugin_gets_its_variables_and_a_failure_never_quotes_its_output() {
        let print =
            |version| format!(r#"echo "{{\"apiVersion\": \"{version}\", \"status\": {{\"token\": \"$GIVEN\"}}}}""#);
        let checks = r#"echo "$KUBERNETES_EXEC_INFO" | grep -q '"cluster":{"server":"https://cloud"' && "#;
        assert_eq!(run(&(checks.to_owned() + &print(VERSIONS[0]))).await.as_deref(), Ok("given"));
        for (script, cause) in [
            (&*print(VERSIONS[1]), "no ExecCredential"),
            ("echo given", "no ExecCredential"),
            ("echo given; echo first >&2; echo no network >&2; exit 3", "exit status: 3: no network"),
            ("yes given", "the credential plugin sh"),
        ] {
            let error = run(script).await.unwrap_err();
            assert!(error.contains(cause) && !error.contains("given"), "{script}: {error}");
        }
    }

    #[test]
    fn settings_that_cannot_work_are_refused_by_name() {
        for (exec, cause) in [
            (json!({"apiVersion": VERSIONS[0]}), "command"),
            (json!({"command": "x", "apiVersion": "v1"}), "apiVersion"),
            (json!({"command": "x", "apiVersion": VERSIONS[0], "interactiveMode": "Always"}), "interactiveMode"),
        ] {
            assert!(plugin(exec).err().unwrap().to_string().contains(cause));
        }
    }
}

//! The programs in `tests/clients`: the official Python client and Java's fabric8, as pods use them.
//!
//! Each reads one command a line, and answers it with one line of JSON. Its watches go on meanwhile.

use std::{
    fs::File,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    process::{Child, ChildStdout},
    time::timeout,
};

use super::{Lab, PATIENCE, hub::Hub, process, repository};

/// Installs and compiles what is missing, and gives the directory of the programs.
async fn set_up() -> PathBuf {
    let mut setup = Command::new(repository().join("scripts/setup"));
    setup.arg("--clients");
    let directory = process::output(setup).await;
    directory.unwrap_or_else(|error| panic!("THE LAB CANNOT RUN: scripts/setup failed:\n{error}")).trim().into()
}

/// How to run one of the programs.
pub struct Library(Command);

impl Library {
    pub async fn python() -> Self {
        let mut python = Command::new(set_up().await.join("clients/venv/bin/python"));
        python.arg("-I").arg(repository().join("tests/clients/python_client.py"));
        Self(python)
    }

    pub async fn fabric8() -> Self {
        let directory = set_up().await.join("clients");
        let mut java = Command::new(directory.join("java"));
        // These keep a short run cheap.
        java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx128m"]);
        java.arg("-cp").arg(format!("{0}/classes:{0}/jars/*", directory.display())).arg("Fabric8");
        Self(java)
    }

    /// Runs it against the API server.
    pub fn direct(&self, lab: &Lab, token: &str) -> Program {
        self.spawn(lab, "direct", &lab.cloud.address.to_string(), &lab.path("ca.crt"), token)
    }

    /// Runs it against the hub's port for pods.
    pub async fn through(&self, lab: &Lab, hub: &Hub, token: &str) -> Program {
        hub.until_status("/pods/certificate", "local").await;
        let authority = lab.path(&hub.name).join("root/pki/poolhub-local-ca.crt");
        self.spawn(lab, "through", &format!("{}:10268", hub.ip), &authority, token)
    }

    fn spawn(&self, lab: &Lab, name: &str, server: &str, authority: &Path, token: &str) -> Program {
        let log = lab.path(&format!("client-{name}.log"));
        let mut command = tokio::process::Command::from(process::command(self.0.get_program()));
        command.args(self.0.get_args()).current_dir(lab.path(""));
        command.env("SERVER", format!("https://{server}")).env("AUTHORITY", authority).env("TOKEN", token);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&log).unwrap());
        let mut child = command.kill_on_drop(true).spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().unwrap()).lines();
        Program { child, answers, log }
    }
}

pub struct Program {
    child: Child,
    answers: Lines<BufReader<ChildStdout>>,
    log: PathBuf,
}

impl Program {
    pub async fn ask(&mut self, command: &str) -> Value {
        // If it has ended, the read says so.
        let _ = self.child.stdin.as_mut().unwrap().write_all(format!("{command}\n").as_bytes()).await;
        match timeout(PATIENCE, self.answers.next_line()).await {
            Ok(Ok(Some(line))) => serde_json::from_str(&line).unwrap_or_else(|_| panic!("not JSON: {line}")),
            end => panic!("no answer to {command:?}: {end:?}\n{}", std::fs::read_to_string(&self.log).unwrap()),
        }
    }
}

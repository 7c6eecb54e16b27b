//! The lab's programs, and processes that end with the lab.

use std::{
    ffi::OsStr,
    fs::File,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::LazyLock,
};

use rustix::process::{Pid, Signal, kill_process};

use super::{repository, until};

/// Runs `scripts/setup`, which prints the directory of the programs.
fn set_up(arguments: &[&str]) -> PathBuf {
    directory_from(Command::new(repository().join("scripts/setup")).args(arguments))
}

fn directory_from(setup: &mut Command) -> PathBuf {
    let setup = setup.stderr(Stdio::inherit()).output().unwrap();
    assert!(setup.status.success(), "THE LAB CANNOT RUN: scripts/setup failed");
    String::from_utf8(setup.stdout).unwrap().trim().into()
}

pub fn program(name: &str) -> PathBuf {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| set_up(&[]));
    DIRECTORY.join(name)
}

/// A program of a version that need not be the control plane's.
pub fn of_kubernetes(version: &str, name: &str) -> PathBuf {
    let mut setup = Command::new(repository().join("scripts/setup"));
    directory_from(setup.arg("--vms").env("POOLHUB_LAB_KUBERNETES", version)).join(name)
}

pub fn go() -> PathBuf {
    set_up(&["--go"]).join("go")
}

pub fn monitoring(program: &str) -> PathBuf {
    set_up(&["--monitoring"]).join(program)
}

/// `helm` or `kubeadm`.
pub fn for_charts(program: &str) -> PathBuf {
    static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| set_up(&["--charts"]));
    DIRECTORY.join(program)
}

/// The manager beside the hub. A hub of another build may have none, and then it is this build's.
pub fn manager() -> PathBuf {
    let own = std::env::current_exe().unwrap().parent().unwrap().with_file_name("poolhub-manager");
    Some(poolhub().with_file_name("poolhub-manager")).filter(|beside| beside.exists()).unwrap_or(own)
}

pub fn poolhub() -> PathBuf {
    if let Some(binary) = std::env::var_os("POOLHUB_LAB_BINARY") {
        return binary.into();
    }
    // Tests, examples and benchmarks all lie one directory below it.
    std::env::current_exe().unwrap().parent().unwrap().with_file_name("poolhub")
}

/// The hub of an earlier release.
pub fn earlier_poolhub() -> PathBuf {
    std::env::var_os("POOLHUB_LAB_EARLIER").expect("POOLHUB_LAB_EARLIER is not set").into()
}

/// A command that none of the user's proxy or poolhub settings reach.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).stdin(Stdio::null());
    command
}

/// Standard output on success, standard error on failure.
pub async fn output(command: Command) -> Result<String, String> {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output().await.unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// With an empty discovery cache each time, so that kubectl relies on its server alone.
pub async fn kubectl(kubeconfig: &Path, arguments: &[&str]) -> Result<String, String> {
    let cache = tempfile::TempDir::new().unwrap();
    let mut kubectl = command(program("kubectl"));
    kubectl.arg("--kubeconfig").arg(kubeconfig).arg("--cache-dir").arg(cache.path()).args(arguments);
    output(kubectl).await
}

pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        Self(
            command
                .stdout(log.try_clone().unwrap())
                .stderr(log)
                .spawn()
                .unwrap_or_else(|error| panic!("{command:?}: {error}")),
        )
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn assert_running(&mut self) {
        assert_eq!(self.0.try_wait().unwrap(), None, "a process of the lab has ended");
    }

    pub async fn terminate(mut self) -> ExitStatus {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        until("the process has ended", async || self.0.try_wait().unwrap()).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

//! The changes that an install is made of, and the journal that can undo them.

use std::{
    fmt,
    fs::{self, Permissions},
    io::{self, Write},
    net::SocketAddr,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use tokio::net::TcpListener;

use super::{InstallError, Survey, waiting};
use crate::{
    commands::{Outcome, text::say},
    pods,
    store::StoreConfig,
    sys::{files, problems::Problems},
};

/// One change to the node.
pub enum Action {
    Write {
        path: PathBuf,
        bytes: Vec<u8>,
        mode: u32,
    },
    MakeDirectory {
        path: PathBuf,
        mode: u32,
    },
    /// A rollback brings a file back, but not a directory.
    Remove(PathBuf),
    RemoveIfEmpty(PathBuf),
    /// Removes a file of the hub's if it is there by then: the hub runs on after the plan is made.
    Purge(PathBuf),
    /// Likewise, but it is only moved aside until every step has succeeded. Its parent goes only if empty.
    PurgeDirectory {
        path: PathBuf,
        with_parent: bool,
    },
    /// Undoes that.
    PutBack(PathBuf),
    /// Fails if any hub has the store open.
    RequireUnused(StoreConfig),
    RemoveLink(String),
    /// With its arguments, separated by spaces.
    Systemctl(String),
    /// Done only by a rollback that gets back to here.
    OnRollback(String),
    FreePorts,
    AwaitHub,
    AwaitCoordinator(SocketAddr),
    AwaitNode,
}

impl Action {
    /// Syncs the file system that it has changed. Syncing all would wait for a dead network mount.
    fn sync(&self) -> std::io::Result<()> {
        let changed = match self {
            Self::Write { path, .. } | Self::MakeDirectory { path, .. } | Self::PurgeDirectory { path, .. } => path,
            Self::Remove(path) | Self::RemoveIfEmpty(path) | Self::Purge(path) | Self::PutBack(path) => path,
            // Where `systemctl enable` makes its links.
            _ => Path::new("/etc/systemd/system"),
        };
        match changed.ancestors().filter(|path| path.is_dir()).find_map(|directory| fs::File::open(directory).ok()) {
            Some(directory) => Ok(rustix::fs::syncfs(directory)?),
            None => Ok(()),
        }
    }

    /// `None` if the file has these contents.
    pub fn write(path: impl Into<PathBuf>, bytes: impl Into<Vec<u8>>, mode: u32) -> Option<Self> {
        let (path, bytes) = (path.into(), bytes.into());
        (!fs::read(&path).is_ok_and(|present| present == bytes)).then_some(Self::Write { path, bytes, mode })
    }

    /// `None` if it is there.
    pub fn make_directory(path: &Path) -> Option<Self> {
        (!path.is_dir()).then(|| Self::MakeDirectory { path: path.into(), mode: 0o700 })
    }

    /// `None` if it is not there.
    pub fn remove(path: impl Into<PathBuf>) -> Option<Self> {
        Some(path.into()).filter(|path| path.symlink_metadata().is_ok()).map(Self::Remove)
    }

    /// With its directory, if nothing else is in it.
    pub fn remove_with_directory(path: &Path) -> impl Iterator<Item = Self> + use<> {
        let directory = path.parent().map(|directory| Self::RemoveIfEmpty(directory.into()));
        Self::remove(path).zip(directory).into_iter().flat_map(<[_; 2]>::from)
    }

    /// Has systemd read its units again.
    pub fn reload() -> Self {
        Self::Systemctl("daemon-reload".into())
    }

    /// Whether the operator is told of it.
    pub fn is_shown(&self) -> bool {
        match self {
            Self::Purge(path) | Self::PurgeDirectory { path, .. } => path.symlink_metadata().is_ok(),
            Self::OnRollback(_) | Self::FreePorts | Self::RemoveIfEmpty(_) | Self::RequireUnused(_) => false,
            _ => true,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write { path, .. } => write!(f, "write {}", path.display()),
            Self::MakeDirectory { path, .. } => write!(f, "make {}", path.display()),
            Self::Remove(path) | Self::RemoveIfEmpty(path) | Self::Purge(path) | Self::PurgeDirectory { path, .. } => {
                write!(f, "remove {}", path.display())
            }
            Self::PutBack(path) => write!(f, "put {} back", path.display()),
            Self::RequireUnused(_) => f.write_str("purge"),
            Self::RemoveLink(name) => write!(f, "remove the link {name}"),
            Self::Systemctl(line) | Self::OnRollback(line) => write!(f, "run systemctl {line}"),
            Self::FreePorts => f.write_str("free the reserved ports"),
            Self::AwaitHub => f.write_str("see the hub answer from the cloud"),
            Self::AwaitCoordinator(address) => write!(f, "see the coordinator listen on {address}"),
            Self::AwaitNode => f.write_str("see the node stay Ready"),
        }
    }
}

/// Its standard output. It has a process group of its own, so that Ctrl-C cannot cut a rollback short.
pub fn systemctl(line: &str) -> Result<String, InstallError> {
    let output = Command::new("systemctl").args(line.split(' ')).stdin(Stdio::null()).process_group(0).output();
    let output = output.map_err(InstallError::NoSystemctl)?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(InstallError::Systemctl(text(&output.stderr).replace('\n', " ")))
    }
}

/// Fails if a hub has the store open.
pub fn require_unused(store: &StoreConfig) -> Result<(), InstallError> {
    if crate::store::is_in_use(store) {
        return Err(InstallError::StoreInUse(store.directory.clone()));
    }
    Ok(())
}

/// What has been done so far, and how to undo it.
pub struct Journal {
    ports: Vec<TcpListener>,
    /// Last first.
    undo: Vec<Action>,
    /// A rollback removes these directories last, when no hub with the new settings writes in them any more.
    made: Vec<PathBuf>,
    /// The directories that were moved aside, and whether each one's parent is to go too.
    purged: Vec<(PathBuf, bool)>,
}

impl Journal {
    pub fn new(ports: Vec<TcpListener>) -> Self {
        Self { ports, undo: Vec::new(), made: Vec::new(), purged: Vec::new() }
    }

    /// Does the action, and records how to undo it.
    pub async fn perform(&mut self, action: &Action, node: &Survey) -> Result<(), InstallError> {
        let done = match action {
            Action::Write { path, bytes, mode } => self.write(path, bytes, *mode),
            Action::MakeDirectory { path, mode } => self.make_directory(path, *mode),
            Action::Remove(path) if path.is_dir() => fs::remove_dir_all(path),
            Action::Remove(path) => self.remove_file(path),
            Action::RemoveIfEmpty(path) => self.remove_if_empty(path).or(Ok(())),
            Action::Purge(path) => files::remove_draft(path).and_then(|()| self.remove_file(path)),
            Action::PurgeDirectory { path, with_parent } => self.move_aside(path, *with_parent),
            Action::PutBack(path) => put_back(path),
            Action::RequireUnused(store) => return require_unused(store),
            Action::RemoveLink(name) => pods::remove_link(name),
            Action::Systemctl(line) => return systemctl(line).map(drop),
            Action::OnRollback(line) => {
                self.undo.push(Action::Systemctl(line.clone()));
                Ok(())
            }
            Action::FreePorts => {
                self.ports.clear();
                Ok(())
            }
            Action::AwaitHub => return Box::pin(waiting::hub(node)).await,
            Action::AwaitCoordinator(address) => return waiting::listener(*address).await,
            Action::AwaitNode => return Box::pin(waiting::node(node)).await,
        };
        // Each step is on disk before the next: kubelet must never be left pointing at a hub that is not there.
        done?;
        Ok(action.sync()?)
    }

    /// Notes how to bring a file back as it is now.
    fn keep(&mut self, path: &Path) -> io::Result<()> {
        self.undo.push(match fs::read(path) {
            Ok(bytes) => Action::Write { path: path.into(), bytes, mode: fs::metadata(path)?.permissions().mode() },
            Err(error) => unless_absent(error).map(|()| Action::Remove(path.into()))?,
        });
        Ok(())
    }

    fn remove_file(&mut self, path: &Path) -> io::Result<()> {
        self.keep(path)?;
        fs::remove_file(path).or_else(unless_absent)
    }

    fn remove_if_empty(&mut self, path: &Path) -> io::Result<()> {
        let mode = fs::metadata(path)?.permissions().mode();
        fs::remove_dir(path)?;
        self.undo.push(Action::MakeDirectory { path: path.into(), mode });
        Ok(())
    }

    fn move_aside(&mut self, path: &Path, with_parent: bool) -> io::Result<()> {
        // A purge that was killed may have left one.
        remove_tree(&aside(path))?;
        match fs::rename(path, aside(path)) {
            // overlayfs cannot rename a directory of its lower layer.
            Err(error) if error.kind() == io::ErrorKind::CrossesDevices => remove_tree(path)?,
            moved => moved.or_else(unless_absent)?,
        }
        self.undo.push(Action::PutBack(path.into()));
        self.purged.push((path.into(), with_parent));
        Ok(())
    }

    /// Its missing ancestors are made for anyone to read.
    fn make_directory(&mut self, path: &Path, mode: u32) -> io::Result<()> {
        if !path.is_dir() {
            path.parent().map_or(Ok(()), |parent| self.make_directory(parent, 0o755))?;
            fs::create_dir(path)?;
            self.made.push(path.into());
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(())
    }

    fn write(&mut self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        // A file that its owner has linked elsewhere stays linked.
        let path = &path.canonicalize().unwrap_or_else(|_| path.into());
        path.parent().map_or(Ok(()), |parent| self.make_directory(parent, 0o755))?;
        self.keep(path)?;
        let draft = files::draft_of(path)?;
        let written = files::private().open(&draft).and_then(|mut file| {
            file.write_all(bytes)
                .and_then(|()| file.set_permissions(Permissions::from_mode(mode)))
                .and_then(|()| file.sync_all())
        });
        written.and_then(|()| files::publish(&draft, path)).inspect_err(|_| _ = fs::remove_file(&draft))
    }

    /// Does what no rollback could undo, once every step has succeeded.
    pub fn finish(self) -> Outcome {
        for (path, with_parent) in &self.purged {
            let aside = aside(path);
            let left =
                |error| Problems::one(format!("poolhub is uninstalled, but {} is left: {error}", aside.display()));
            remove_tree(&aside).map_err(left)?;
            if let Some(parent) = path.parent().filter(|_| *with_parent) {
                let _ = fs::remove_dir(parent);
            }
        }
        Ok(())
    }

    /// Stops at a step that fails, and says why: each is safe only once the later ones are undone.
    pub async fn roll_back(mut self, node: &Survey) -> Option<String> {
        self.ports.clear();
        // An earlier hub is back by then, and keeps the directories that its own settings name.
        let earlier = node.earlier.as_ref().ok().filter(|_| node.was_running());
        let in_use = earlier
            .into_iter()
            .flat_map(|config| config.store.iter().map(|store| &store.directory).chain([&config.root]));
        let in_use = Vec::from_iter(in_use);
        self.made.retain(|made| !in_use.iter().any(|used| used.starts_with(made)));
        let steps = Vec::from_iter(self.made.drain(..).map(Action::Remove).chain(self.undo.drain(..)));
        for action in steps.iter().rev() {
            say(&format!("{:13}{action}", "rollback"));
            if let Err(cause) = self.perform(action, node).await {
                return Some(format!("rollback: cannot {action}: {cause}"));
            }
        }
        None
    }
}

fn aside(path: &Path) -> PathBuf {
    files::reserved_name(path, "purged")
}

/// Whatever has been made in its place goes: its key is not the one that comes back.
fn put_back(path: &Path) -> io::Result<()> {
    remove_tree(path)?;
    fs::rename(aside(path), path).or_else(unless_absent)
}

fn remove_tree(path: &Path) -> io::Result<()> {
    fs::remove_dir_all(path).or_else(unless_absent)
}

fn unless_absent(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}

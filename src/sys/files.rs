//! Private files that survive a power cut whole.

use std::{
    ffi::OsString,
    fs::{self, DirBuilder, File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

const DRAFT: &str = "draft";

/// A name beside `path` that no user would give a file. With its dot, kubelet and systemd pass over it.
pub fn reserved_name(path: &Path, purpose: &str) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".poolhub-");
    name.push(purpose);
    path.with_file_name(name)
}

/// Where to write what [`publish`] then puts in the place of `path`.
pub fn draft_of(path: &Path) -> io::Result<PathBuf> {
    create_directory(parent(path))?;
    // One that was left behind may have another mode, or be a link.
    remove_draft(path)?;
    Ok(reserved_name(path, DRAFT))
}

/// Removes what an interrupted write of `path` has left, if anything.
pub fn remove_draft(path: &Path) -> io::Result<()> {
    match fs::remove_file(reserved_name(path, DRAFT)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new("."))
}

/// Renames a synced draft to its name, and syncs the directory.
pub fn publish(draft: &Path, path: &Path) -> io::Result<()> {
    fs::rename(draft, path)?;
    File::open(parent(path))?.sync_all()
}

/// Replaces a file, which is for its owner alone. A power cut leaves the old content or the new.
pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let draft = draft_of(path)?;
    let mut file = private().open(&draft)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    publish(&draft, path)
}

/// Makes or replaces a symbolic link in one step.
pub fn link_durably(path: &Path, target: &Path) -> io::Result<()> {
    let draft = draft_of(path)?;
    std::os::unix::fs::symlink(target, &draft)?;
    publish(&draft, path)
}

/// With its parents, each for its owner alone.
pub fn create_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Opens for writing, and creates a file that is for its owner alone.
pub fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

/// Differs whenever the file that a path leads to has been replaced or written.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp(Option<(u64, u64, i64, i64)>);

impl Stamp {
    /// The file as it is now. All missing files have the same stamp.
    pub fn of(path: &Path) -> Self {
        Self(fs::metadata(path).ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())))
    }
}

/// Runs work that syncs files where it cannot hold up requests.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> io::Result<T> + Send + 'static) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// [`write_durably`], without blocking the thread that serves traffic.
pub async fn write(path: PathBuf, bytes: impl Into<Vec<u8>>) -> io::Result<()> {
    let bytes = bytes.into();
    off_thread(move || write_durably(&path, &bytes)).await
}

//! The unix socket that the driver listens on.

use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;

use crate::error::{Context, Result, ensure};

#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Endpoint(PathBuf);

/// Removes the socket when it is dropped.
pub struct SocketFile(PathBuf);

impl Endpoint {
    /// As with ceph-csi, `unix://csi/csi.sock` means `/csi/csi.sock`.
    pub fn parse(text: &str) -> Result<Self> {
        let path = text
            .strip_prefix("unix:")
            .or(text.starts_with('/').then_some(text))
            .unwrap_or_default()
            .trim_start_matches('/');
        ensure!(!path.is_empty(), Invalid, "the endpoint must be a unix socket, such as unix:///csi/csi.sock");
        Ok(Self(Path::new("/").join(path)))
    }

    pub(super) fn listen(&self) -> Result<(UnixListenerStream, SocketFile)> {
        if let Ok(found) = fs::symlink_metadata(&self.0) {
            ensure!(found.file_type().is_socket(), Precondition, "{self} exists and is not a socket");
            ensure!(UnixStream::connect(&self.0).is_err(), Precondition, "another process is serving on {self}");
            fs::remove_file(&self.0).context(format_args!("remove the old {self}"))?;
        }
        self.0.parent().map(fs::create_dir_all).transpose().context(format_args!("create the directory of {self}"))?;
        let listener = UnixListener::bind(&self.0).context(format_args!("listen on {self}"))?;
        Ok((UnixListenerStream::new(listener), SocketFile(self.0.clone())))
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unix://{}", self.0.display())
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // A successor may have taken the path during the shutdown.
        if UnixStream::connect(&self.0).is_err() {
            let _ = fs::remove_file(&self.0);
        }
    }
}

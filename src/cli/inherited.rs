//! Lets a command take the flags of the driver whose container it is run in.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// The device number and the inode number of a file.
type FileIdentity = (u64, u64);

/// Returns the arguments of the container's first process, if that process is this program and runs as the driver.
///
/// Outside a container there is no such process, so a command never takes the flags of a driver that merely runs on
/// the same machine.
pub fn driver_arguments() -> Option<Vec<OsString>> {
    let own = Path::new("/proc/self");
    let program = identity_of(own, "exe")?;
    let mounts = identity_of(own, "ns/mnt")?;
    let itself = fs::canonicalize(own).ok()?;

    for entry in fs::read_dir("/proc").ok()?.flatten() {
        let process = entry.path();
        if process == itself || !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            continue;
        }
        if identity_of(&process, "exe") != Some(program) || identity_of(&process, "ns/mnt") != Some(mounts) {
            continue;
        }
        // Another command that was started in the container also looks like a first process, so the arguments decide.
        if is_first_in_container(&process, mounts)
            && let Some(arguments) = arguments_of(&process)
            && starts_driver(&arguments)
        {
            return Some(arguments);
        }
    }
    None
}

/// Identifies the target of a link in a process's directory under /proc.
fn identity_of(process: &Path, link: &str) -> Option<FileIdentity> {
    let file = fs::metadata(process.join(link)).ok()?;
    Some((file.dev(), file.ino()))
}

/// Returns true if the process's parent is outside this PID namespace, or outside the mount namespace `mounts`.
fn is_first_in_container(process: &Path, mounts: FileIdentity) -> bool {
    let status = fs::read_to_string(process.join("status")).unwrap_or_default();
    let Some(parent) = status.lines().find_map(|line| line.strip_prefix("PPid:")) else { return false };
    let parent = parent.trim();
    if parent == "0" {
        return true;
    }
    identity_of(&Path::new("/proc").join(parent), "ns/mnt").is_some_and(|parent_mounts| parent_mounts != mounts)
}

/// Returns the process's arguments, without the name of the program.
fn arguments_of(process: &Path) -> Option<Vec<OsString>> {
    let line = fs::read(process.join("cmdline")).ok()?;
    let words = line.strip_suffix(b"\0")?.split(|&byte| byte == 0);
    Some(words.skip(1).map(|word| OsString::from_vec(word.to_vec())).collect())
}

/// Returns true if the arguments are valid and name no command.
fn starts_driver(arguments: &[OsString]) -> bool {
    let mut line = vec![OsString::from("rbd-csi")];
    line.extend_from_slice(arguments);
    super::parse(line.into_iter()).is_ok_and(|flags| flags.command.is_none())
}

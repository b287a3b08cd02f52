//! Lets a command take the flags of the driver whose container it is run in.

use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The arguments of the container's first process, if that is this program. Outside a container there is none, so a
/// command never takes up the flags of a driver that merely runs on the same machine.
pub fn driver_arguments() -> Option<Vec<OsString>> {
    let identity =
        |process: &Path, link: &str| fs::metadata(process.join(link)).map(|file| (file.dev(), file.ino())).ok();
    let own = Path::new("/proc/self");
    let (program, mounts, itself) = (identity(own, "exe")?, identity(own, "ns/mnt")?, fs::canonicalize(own).ok()?);
    let is_first = |process: &PathBuf| {
        let status = fs::read_to_string(process.join("status")).unwrap_or_default();
        let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).map(str::trim);
        parent.is_some_and(|parent| {
            parent == "0" || identity(&Path::new("/proc").join(parent), "ns/mnt").is_some_and(|theirs| theirs != mounts)
        })
    };
    let processes = fs::read_dir("/proc")
        .ok()?
        .filter_map(|entry| entry.ok())
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let arguments_of = |process: PathBuf| {
        let line = fs::read(process.join("cmdline")).ok()?;
        Some(Vec::from_iter(
            line.strip_suffix(b"\0")?.split(|&byte| byte == 0).skip(1).map(|word| OsString::from_vec(word.to_vec())),
        ))
    };
    processes
        .map(|entry| entry.path())
        .filter(|process| {
            *process != itself
                && identity(process, "exe") == Some(program)
                && identity(process, "ns/mnt") == Some(mounts)
        })
        .filter(is_first)
        .filter_map(arguments_of)
        // Another command that was started in the container looks the same.
        .find(|arguments| {
            super::parse(std::iter::once("rbd-csi".into()).chain(arguments.iter().cloned()))
                .is_ok_and(|flags| flags.command.is_none())
        })
}

//! Finds out who keeps a device open, for an error's message.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, StatxFlags, major, minor, statx};

use super::filesystem::is_active_on;
use super::{Device, swap};

const SHOWN: usize = 5;

/// As in `process 4123 (dd), /dev/dm-0`.
pub fn holders_of(device: &Device) -> String {
    let looped = entries("/sys/block").filter(|other| {
        fs::read_to_string(other.join("loop/backing_file"))
            .is_ok_and(|path| is_node_of(Path::new(path.trim_end()), device))
    });
    let mut holders: Vec<String> = device.holders().unwrap_or_default().iter().map(Device::to_string).collect();
    holders.extend(looped.map(|path| format!("/dev/{}", name_of(&path))));
    let (number, mut namespaces) = (format!("{}:{}", major(device.number()), minor(device.number())), BTreeMap::new());
    for process in entries("/proc").filter(|path| name_of(path).parse::<u32>().is_ok()) {
        let command = fs::read_to_string(process.join("comm")).unwrap_or_default();
        let described = format!("process {} ({})", name_of(&process), command.trim_end().escape_debug());
        if entries(process.join("fd")).any(|file| is_node_of(&file, device)) {
            holders.push(described.clone());
        }
        if let Ok(namespace) = fs::read_link(process.join("ns/mnt")) {
            namespaces.entry(namespace).or_insert((process, described));
        }
    }
    for (process, described) in namespaces.into_values() {
        let mounts = String::from_utf8_lossy(&fs::read(process.join("mountinfo")).unwrap_or_default()).into_owned();
        if mounts.lines().any(|line| line.split(' ').nth(2) == Some(&number)) {
            holders.push(format!("a mount in the namespace of {described}"));
        }
    }
    holders.truncate(SHOWN);
    if holders.is_empty() && is_active_on(device) {
        let mut holder =
            "a filesystem that is no longer mounted but still has open files, or that has shut down while \
                          frozen (then only a restart of the node frees it)"
                .to_owned();
        let swap_files = swap::active_files();
        if !swap_files.is_empty() {
            holder += &format!(", or that holds one of the swap files {swap_files:?} from /proc/swaps");
        }
        return holder;
    }
    if holders.is_empty() { "something that the driver cannot see".to_owned() } else { holders.join(", ") }
}

fn entries<P: AsRef<Path>>(directory: P) -> impl Iterator<Item = PathBuf> + use<P> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// It asks no server, since any file may be on a filesystem that hangs.
fn is_node_of(path: &Path, device: &Device) -> bool {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::TYPE).is_ok_and(|status| {
        FileType::from_raw_mode(status.stx_mode.into()) == FileType::BlockDevice
            && (status.stx_rdev_major, status.stx_rdev_minor) == (major(device.number()), minor(device.number()))
    })
}

//! Checks that this machine has the kernel, the network and the programs that a node needs.

use crate::finding::Finding;
use crate::host::mapping::Mounter;
use crate::host::{KernelVersion, could_load_module, is_installed, network_outlives_container};

/// Returns warnings and never blockers, because the command may run on a machine that is not a node.
pub fn check(mounter: Mounter) -> Vec<Finding> {
    let mut problems = Vec::new();
    let (module, daemon) = match mounter {
        Mounter::Krbd => ("rbd", None),
        Mounter::Nbd => ("nbd", Some("rbd-nbd")),
        Mounter::Fuse => ("fuse", None),
    };
    if !could_load_module(module) {
        problems.push(format!(
            "its kernel has no module {module}, which mounter {mounter} needs; install it, and mount /lib/modules"
        ));
    }
    if mounter == Mounter::Nbd && KernelVersion::running() < KernelVersion(5, 14) {
        problems.push("rbd-nbd needs Linux 5.14; upgrade the kernel, or use mounter rbd".to_owned());
    }
    if mounter == Mounter::Krbd && !network_outlives_container() {
        problems.push(
            "this is not the host's network, which krbd needs; use that, or set rbd.netNamespaceFilePath".to_owned(),
        );
    }
    let programs = ["blkid", "mkfs.ext4", "e2fsck", "resize2fs", "mkfs.xfs", "xfs_growfs", "xfs_repair", "cryptsetup"];
    let missing: Vec<_> = programs.into_iter().chain(daemon).filter(|program| !is_installed(program)).collect();
    if !missing.is_empty() {
        problems.push(format!("it lacks the programs {}; install them", missing.join(", ")));
    }
    problems.into_iter().map(|problem| Finding::warning("this machine, as a node", problem)).collect()
}

//! What the running kernel can do.

use std::path::Path;

use super::program::Program;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Version(pub u32, pub u32);

impl Version {
    pub fn running() -> Self {
        let name = rustix::system::uname();
        let release = name.release().to_string_lossy();
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().unwrap_or(0));
        Self(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

/// Loads the module unless `sign` shows that it is there, and says whether it is now.
pub fn has_module(name: &str, sign: &str) -> bool {
    if !Path::new(sign).exists()
        && let Err(cause) = Program::new("modprobe").arg(name).run()
    {
        tracing::debug!("{cause}");
    }
    Path::new(sign).exists()
}

/// Whether the driver is on the machine's own network. Where the node is itself a container, that
/// is the network of a process 1 that is outside the driver's container.
pub fn network_outlives_container() -> bool {
    let same = |kind| {
        let [own, first] = ["self", "1"].map(|process| std::fs::read_link(format!("/proc/{process}/ns/{kind}")).ok());
        own == first
    };
    // Only the first network namespace has this setting.
    Path::new("/proc/sys/net/core/netdev_max_backlog").exists() || (same("net") && !same("mnt"))
}

/// Loads nothing.
pub fn could_load_module(name: &str) -> bool {
    Path::new("/sys/module").join(name).exists() || Program::new("modprobe").args(["--dry-run", name]).run().is_ok()
}

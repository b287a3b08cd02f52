//! What the running kernel can do.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::GzDecoder;
use rustix::io::Errno;

use super::program::Program;
use crate::error::{Context, Result};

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
        && let Err(cause) = load_module(name)
    {
        tracing::debug!("{cause}");
    }
    Path::new(sign).exists()
}

fn load_module(name: &str) -> Result<()> {
    let Err(refusal) = Program::new("modprobe").arg(name).run() else { return Ok(()) };
    // Debian's modprobe can find modules that are packed with gzip, but not read them.
    let plan = Program::new("modprobe").args(["--show-depends", name]).with_whole_output().run()?;
    let files: Vec<&str> = plan.split(' ').filter(|word| word.ends_with(".ko.gz")).collect();
    if files.is_empty() {
        return Err(refusal);
    }
    for path in files {
        let mut module = Vec::new();
        File::open(path)
            .and_then(|file| GzDecoder::new(file).read_to_end(&mut module))
            .context(format_args!("read {path}"))?;
        match rustix::system::init_module(&module, &own_parameters(&plan, path)?) {
            Err(Errno::EXIST) => {}
            loaded => loaded.context(format_args!("load {path}"))?,
        }
    }
    Ok(())
}

/// What follows the file's name in modprobe's plan.
fn own_parameters(plan: &str, path: &str) -> Result<CString> {
    let words = plan.split(' ').skip_while(|word| *word != path).skip(1).take_while(|word| word.contains('='));
    CString::new(words.collect::<Vec<_>>().join(" ")).context("pass a module's parameters")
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

//! Finds out what the running kernel supports, and loads kernel modules.

use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use flate2::read::GzDecoder;
use rustix::io::Errno;

use super::program::Program;
use crate::error::{Context, Result};

/// The major and minor version of a Linux kernel.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct KernelVersion(pub u32, pub u32);

impl KernelVersion {
    pub fn running() -> Self {
        let name = rustix::system::uname();
        let release = name.release().to_string_lossy();
        let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|digits| digits.parse().unwrap_or(0));
        Self(numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
    }
}

/// Returns whether the module is available, after loading the module if necessary. `indicator_path` is a path that
/// exists when the module is loaded or built in.
pub fn has_module(name: &str, indicator_path: &str) -> bool {
    if !Path::new(indicator_path).exists()
        && let Err(cause) = load_module(name)
    {
        tracing::debug!("{cause}");
    }
    Path::new(indicator_path).exists()
}

fn load_module(name: &str) -> Result<()> {
    let Err(modprobe_error) = Program::new("modprobe").arg(name).run() else { return Ok(()) };

    // Debian's modprobe can find modules that are compressed with gzip, but cannot read them.
    let plan = Program::new("modprobe").args(["--show-depends", name]).with_whole_output().run()?;
    let files: Vec<&str> = plan.split(' ').filter(|word| word.ends_with(".ko.gz")).collect();
    if files.is_empty() {
        return Err(modprobe_error);
    }

    for path in files {
        let file = File::open(path).context(format_args!("read {path}"))?;
        let mut module = Vec::new();
        GzDecoder::new(file).read_to_end(&mut module).context(format_args!("read {path}"))?;
        match rustix::system::init_module(&module, &module_parameters(&plan, path)?) {
            Err(Errno::EXIST) => {}
            loaded => loaded.context(format_args!("load {path}"))?,
        }
    }
    Ok(())
}

/// Returns the parameters that follow the module's path in `plan`, the output of `modprobe --show-depends`.
fn module_parameters(plan: &str, path: &str) -> Result<CString> {
    let words = plan.split(' ').skip_while(|word| *word != path).skip(1).take_while(|word| word.contains('='));
    CString::new(words.collect::<Vec<_>>().join(" ")).context("pass a module's parameters")
}

/// Returns whether the driver runs in the host's network namespace. If the node is itself a container, the host's
/// namespace is the namespace of a process 1 that runs outside the driver's container.
pub fn network_outlives_container() -> bool {
    // Only the initial network namespace has this setting.
    if Path::new("/proc/sys/net/core/netdev_max_backlog").exists() {
        return true;
    }
    shares_namespace_with_init("net") && !shares_namespace_with_init("mnt")
}

fn shares_namespace_with_init(kind: &str) -> bool {
    let own_namespace = std::fs::read_link(format!("/proc/self/ns/{kind}")).ok();
    let init_namespace = std::fs::read_link(format!("/proc/1/ns/{kind}")).ok();
    own_namespace == init_namespace
}

/// Returns whether the module is loaded or could be loaded. This function does not load the module.
pub fn could_load_module(name: &str) -> bool {
    Path::new("/sys/module").join(name).exists() || Program::new("modprobe").args(["--dry-run", name]).run().is_ok()
}

//! The kernel's RBD driver, through sysfs.
//!
//! The key goes by way of the kernel's keyring, since the kernel shows what was written to it.
//! The name of that key is the mapping's label.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::LazyLock;
use std::thread;
use std::time::Duration;

use super::{MapRequest, Target};
use crate::config::{Credentials, Fsid, KeyType};
use crate::error::{Context, Kind, Result, ensure, error};
use crate::host::device::{Device, read_attribute};
use crate::host::holders::holders_of;
use crate::host::{kernel, sys};
use crate::progress::poll;

const BUS: &str = "/sys/bus/rbd";
/// The kernel takes no more than this many monitors.
const MAX_MONITORS: usize = 31;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Protocol {
    Msgr1,
    /// In the clear, unless the daemons insist.
    Msgr2,
    Msgr2PreferSecure,
    Msgr2Secure,
}

pub struct KernelRoute {
    pub fsid: Fsid,
    /// Addresses that speak `protocol`.
    pub monitors: Vec<SocketAddr>,
    pub protocol: Protocol,
    /// Without it, the kernel has one client for all of a user's images.
    pub own_client: bool,
}

/// The bits of the image features that krbd has, or `None` if this kernel has no krbd.
pub fn krbd_features() -> Result<Option<u64>> {
    // Layering and striping, which is all that kernels from before this attribute are sure to have.
    const OLDEST: u64 = 3;
    if !kernel::has_module("rbd", BUS) {
        return Ok(None);
    }
    let mask = read_attribute(Path::new(BUS).join("supported_features"))?;
    Ok(Some(mask.and_then(|mask| u64::from_str_radix(mask.trim_start_matches("0x"), 16).ok()).unwrap_or(OLDEST)))
}

/// It came with Linux 5.11, and distributions have carried it back. Its code is then among the kernel's symbols.
pub fn krbd_has_msgr2() -> bool {
    static FOUND: LazyLock<bool> = LazyLock::new(|| {
        let is_listed =
            |file| BufReader::new(file).lines().map_while(io::Result::ok).any(|line| line.contains(" ceph_con_v2_"));
        kernel::Version::running() >= kernel::Version(5, 11) || File::open("/proc/kallsyms").is_ok_and(is_listed)
    });
    *FOUND
}

/// Distributions carry new key types back to old kernels, so this asks.
pub fn krbd_takes_key(credentials: &Credentials) -> bool {
    /// ENOTSUPP, which is the kernel's own and has no name outside it.
    const UNKNOWN_TYPE: i32 = 524;
    let offer = || sys::add_ceph_key("rbd-csi.trial", credentials.key_bytes()).err()?.raw_os_error();
    // The key ends with the thread.
    let refusal = || thread::scope(|scope| thread::Builder::new().spawn_scoped(scope, offer).ok()?.join().ok()?);
    credentials.key_type() == KeyType::Aes || !matches!(refusal(), Some(UNKNOWN_TYPE | libc::EINVAL))
}

pub fn map(route: &KernelRoute, request: &MapRequest<'_>) -> Result<()> {
    let MapRequest { target: Target { access, pool, image, .. }, label, .. } = request;
    sys::add_ceph_key(&label.to_string(), access.credentials.key_bytes()).context("give the kernel the Ceph key")?;
    let monitors: Vec<String> = route.monitors.iter().take(MAX_MONITORS).map(SocketAddr::to_string).collect();
    let line = format!("{} {} {pool} {image} -", monitors.join(","), options(route, request).join(","));
    open_bus("add")?.write_all(line.as_bytes()).map_err(|cause| {
        let (kind, hint) = match cause.raw_os_error() {
            Some(libc::ETIMEDOUT) => (Kind::Unavailable, "can the node's kernel reach the monitors and OSDs?"),
            Some(libc::EPERM | libc::EACCES) => {
                (Kind::Denied, "does the Ceph user have `profile rbd` on mon and pool?")
            }
            Some(libc::EROFS | libc::EBUSY) => (Kind::Precondition, "does another client hold the image's lock?"),
            Some(libc::EINVAL | libc::ENXIO) => {
                (Kind::Precondition, "does this kernel have the map options and image features?")
            }
            Some(libc::ENOENT) => {
                (Kind::Unavailable, "has its pool, its namespace or the image just been renamed or removed?")
            }
            _ => (Kind::Internal, ""),
        };
        error!(Internal, "krbd cannot map {pool}/{image}: {cause}; {hint} `dmesg` on the node says more")
            .with_kind(kind)
    })
}

fn options(route: &KernelRoute, request: &MapRequest<'_>) -> Vec<String> {
    let MapRequest { target: Target { access, read_only, .. }, label, options, .. } = request;
    let mut words =
        vec![format!("name={}", access.credentials.user), format!("key={label}"), format!("fsid={}", route.fsid)];
    if !access.cluster.namespace.is_default() {
        words.push(format!("_pool_ns={}", access.cluster.namespace));
    }
    match route.protocol {
        _ if options.krbd.has("ms_mode") => {}
        Protocol::Msgr1 => {}
        Protocol::Msgr2 => words.push("ms_mode=prefer-crc".to_owned()),
        Protocol::Msgr2PreferSecure => words.push("ms_mode=prefer-secure".to_owned()),
        Protocol::Msgr2Secure => words.push("ms_mode=secure".to_owned()),
    }
    // The first two are the `rbd` program's. The caller has folded the rest into `read_only`.
    let mut left_out = vec!["udev", "noudev", "ro", "read_only", "rw", "read_write"];
    // Kernels before 5.11 know no such option.
    if route.protocol == Protocol::Msgr1 {
        left_out.push("ms_mode");
    }
    if label.watch_only {
        left_out.push("exclusive");
    }
    words.extend(options.krbd.words_without(&left_out));
    words.extend(route.own_client.then(|| "noshare".to_owned()));
    words.extend(read_only.then(|| "read_only".to_owned()));
    words
}

pub fn label_text(device: &Device) -> Result<Option<String>> {
    let key_name =
        |line: String| line.split([' ', ',']).find_map(|word| word.strip_prefix("key=")).unwrap_or_default().to_owned();
    Ok(device.attribute("device/config_info")?.map(key_name))
}

pub fn refresh(device: &Device) -> Result<()> {
    open(&Path::new("/sys/block").join(device.name()).join("device/refresh"))?
        .write_all(b"1")
        .context(format_args!("refresh {device}"))
}

pub fn unmap(device: &Device, force: bool) -> Result<()> {
    let number = device.name().trim_start_matches("rbd");
    let line = if force { format!("{number} force") } else { number.to_owned() };
    let mut bus = open_bus("remove")?;
    // udev opens a device for a moment after every change.
    let outcome = poll(Duration::from_secs(3), || match bus.write_all(line.as_bytes()) {
        Err(cause) if cause.kind() == io::ErrorKind::ResourceBusy => Ok(None),
        other => other.map(Some),
    });
    let removed = outcome.context(format_args!("unmap {device}"))?.is_some();
    ensure!(removed, Precondition, "{device} is still open, by {}; end that", holders_of(device));
    Ok(())
}

fn open_bus(verb: &str) -> Result<File> {
    let single_major = Path::new(BUS).join(format!("{verb}_single_major"));
    open(&if single_major.exists() { single_major } else { Path::new(BUS).join(verb) })
}

/// Apart from the write, since krbd gives the same errors other meanings.
fn open(path: &Path) -> Result<File> {
    OpenOptions::new().write(true).open(path).map_err(|cause| {
        error!(
            Precondition,
            "cannot open {}: {cause}; the driver needs the host's /sys, mounted writable",
            path.display()
        )
    })
}

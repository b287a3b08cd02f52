//! The `rbd-nbd` daemon. The device's cookie is the mapping's label and its `DaemonSpec`.

use std::collections::HashSet;
use std::fs;
use std::os::fd::AsFd;

use super::{DaemonSpec, MapOptions, Mapping, Target, ceph_tool, nbd_errors, nbd_netlink};
use crate::error::{Context, Result, ensure, error};
use crate::host::program::{Program, all_arguments, arguments_of, is_running_with, kill_all_with};
use crate::host::{Device, kernel};

const NAME: &str = "rbd-nbd";
const COOKIE: &str = "--cookie=";
/// With the timeouts, I/O waits for a slow cluster, and up to a year for a new daemon, where it would fail.
/// Without the cache, a daemon that dies takes no write with it that it has answered.
const DEFAULTS: [(&str, &str); 4] =
    [("try-netlink", ""), ("io-timeout", "=0"), ("reattach-timeout", "=31536000"), ("rbd-cache", "=false")];

pub fn nbd_options(options: &MapOptions) -> Vec<String> {
    let defaults = DEFAULTS.iter().filter(|(name, _)| !options.nbd.has(name));
    let defaults = defaults.map(|(name, value)| format!("{name}{value}"));
    defaults.chain(options.nbd.words_without(&["read-only"])).collect()
}

pub fn map(target: &Target<'_>, daemon_spec: &DaemonSpec, cookie: &str) -> Result<()> {
    ensure!(
        kernel::has_module("nbd", "/sys/module/nbd"),
        Precondition,
        "mounter rbd-nbd needs the nbd kernel module, which this node lacks"
    );
    daemon("map", target, daemon_spec, cookie)?.run().map(drop)
}

/// The kernel takes a new daemon only with the device's cookie, and only in place of a dead one.
pub fn attach(mapping: &Mapping, target: &Target<'_>, daemon_spec: &DaemonSpec) -> Result<()> {
    daemon("attach", target, daemon_spec, &mapping.mark)?.arg("--device").arg(mapping.device.path()).run().map(drop)
}

fn daemon(verb: &str, target: &Target<'_>, daemon_spec: &DaemonSpec, cookie: &str) -> Result<Program> {
    let Target { access, pool, image, read_only } = target;
    let namespace = &access.cluster.namespace;
    let spec = if namespace.is_default() { format!("{pool}/{image}") } else { format!("{pool}/{namespace}/{image}") };
    let mut words = daemon_spec.options.clone();
    words.extend(read_only.then(|| "read-only".to_owned()));
    if let Some(log) = &daemon_spec.log {
        log.file.parent().map(fs::create_dir_all).transpose().context("create cephLogDir")?;
        words.push(format!("log-file={}", log.file.display()));
    }
    let program = ceph_tool::for_cluster(Program::new(NAME), access)?.args([verb, &spec, &format!("{COOKIE}{cookie}")]);
    Ok(program.args(words.iter().map(|word| format!("--{word}"))))
}

/// The kernel repeats what a dead daemon has left unanswered only when the request's timer fires. Without a timeout that
/// timer fails nothing, and runs for 30 s. Each daemon's start sets it back to that.
pub fn shorten_timer(device: &Device, daemon_spec: &DaemonSpec) {
    let is_timeout = |option: &&String| option.starts_with("io-timeout=") || option.starts_with("timeout=");
    if daemon_spec.options.iter().filter(is_timeout).all(|option| option.ends_with("=0"))
        && let Err(cause) = fs::write(format!("/sys/block/{}/queue/io_timeout", device.name()), "4000")
    {
        tracing::warn!("after a restart, I/O on {device} will wait for up to 30 s more: {cause}");
    }
}

pub fn label_text(device: &Device) -> Result<Option<String>> {
    let Some(pid) = device.attribute("pid")? else { return Ok(None) };
    let from_daemon =
        || arguments_of(&pid).iter().find_map(|argument| argument.strip_prefix(COOKIE).map(str::to_owned));
    Ok(Some(kept_cookie(device)?.or_else(from_daemon).unwrap_or_default()))
}

/// Kernels before 5.14 keep none.
pub fn kept_cookie(device: &Device) -> Result<Option<String>> {
    Ok(device.attribute("backend")?.filter(|text| !text.is_empty()))
}

pub fn is_served(cookie: &str) -> Result<bool> {
    is_running_with(&format!("{COOKIE}{cookie}"))
}

pub fn kill(cookie: &str) -> Result<()> {
    kill_all_with(&format!("{COOKIE}{cookie}"))
}

pub fn are_served(cookies: &[String]) -> Result<bool> {
    let running: HashSet<String> =
        all_arguments()?.filter_map(|word| word.strip_prefix(COOKIE).map(str::to_owned)).collect();
    Ok(cookies.iter().all(|cookie| running.contains(cookie)))
}

pub fn resize(device: &Device, size: u64) -> Result<()> {
    let cookie = kept_cookie(device)?.unwrap_or_default();
    nbd_netlink::resize(index_of(device)?, &cookie, size).context(format_args!("resize {device}"))
}

/// The kernel compares the cookie, so this cannot reach a device that has been given to another volume.
pub fn fail_requests(Mapping { device, mark, .. }: &Mapping) -> Result<()> {
    let socket = nbd_errors::start().context("start a thread")?;
    nbd_netlink::reconnect(index_of(device)?, mark, socket.as_fd()).context(format_args!("fail the I/O of {device}"))
}

fn index_of(device: &Device) -> Result<u32> {
    device.name().trim_start_matches("nbd").parse().map_err(|_| error!(Internal, "{device} is no nbd device"))
}

pub fn unmap(Mapping { device, mark, log, .. }: &Mapping) -> Result<()> {
    Program::new(NAME).arg("unmap").arg(device.path()).run()?;
    ceph_tool::await_exit(NAME, &format!("{COOKIE}{mark}"))?;
    log.iter().for_each(super::DaemonLog::close);
    Ok(())
}

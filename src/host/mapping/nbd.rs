//! The `rbd-nbd` daemon. The device's cookie is the mapping's label.

use super::{Label, MapRequest, ceph_tool, nbd_netlink};
use crate::error::{Context, Result, ensure, error};
use crate::host::program::{Program, arguments_of, is_running_with};
use crate::host::{Device, kernel};

const NAME: &str = "rbd-nbd";
const COOKIE: &str = "--cookie=";

/// With these, I/O waits for a slow cluster or a replaced daemon, where it would fail.
const DEFAULTS: [(&str, &str); 3] = [("try-netlink", ""), ("io-timeout", "=0"), ("reattach-timeout", "=300")];

pub fn map(request: &MapRequest<'_>) -> Result<()> {
    let MapRequest { access, pool, image, label, options, .. } = request;
    ensure!(
        kernel::has_module("nbd", "/sys/module/nbd"),
        Precondition,
        "mounter rbd-nbd needs the nbd kernel module, which this node lacks"
    );
    let namespace = &access.cluster.namespace;
    let spec = if namespace.is_default() { format!("{pool}/{image}") } else { format!("{pool}/{namespace}/{image}") };

    let defaults = DEFAULTS.iter().filter(|(name, _)| !options.nbd.has(name));
    let mut words: Vec<String> = defaults.map(|(name, value)| format!("{name}{value}")).collect();
    words.extend(request.shared.then(|| "rbd-cache=false".to_owned()));
    words.extend(options.nbd.words_without(&["read-only"]));
    words.extend(request.read_only.then(|| "read-only".to_owned()));

    let program = ceph_tool::program(NAME, access)?.args(["map", &spec, &cookie(label)]);
    program.args(words.iter().map(|word| format!("--{word}"))).run().map(drop)
}

pub fn label_text(device: &Device) -> Result<Option<String>> {
    let Some(pid) = device.attribute("pid")? else { return Ok(None) };
    // Kernels before 5.14 keep no cookie.
    let from_daemon =
        || arguments_of(&pid).iter().find_map(|argument| argument.strip_prefix(COOKIE).map(str::to_owned));
    Ok(Some(device.attribute("backend")?.filter(|text| !text.is_empty()).or_else(from_daemon).unwrap_or_default()))
}

pub fn is_served(label: &Label) -> Result<bool> {
    is_running_with(&cookie(label))
}

pub fn resize(device: &Device, size: u64) -> Result<()> {
    let index =
        device.name().trim_start_matches("nbd").parse().map_err(|_| error!(Internal, "{device} is no nbd device"))?;
    let cookie = device.attribute("backend")?.unwrap_or_default();
    nbd_netlink::resize(index, &cookie, size).context(format_args!("resize {device}"))
}

pub fn unmap(device: &Device, label: Option<&Label>) -> Result<()> {
    Program::new(NAME).arg("unmap").arg(device.path()).run()?;
    label.map_or(Ok(()), |label| ceph_tool::await_exit(NAME, &cookie(label)))
}

fn cookie(label: &Label) -> String {
    format!("{COOKIE}{label}")
}

//! Makes a connection, and finds out why one fails.

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use ceph::rados as sys;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use secrecy::ExposeSecret;

use super::cluster::Cluster;
use super::version::library_version;
use crate::ceph::error::{Absent, CephError, CephResult, c_string};
use crate::ceph::fencing::clients::BLOCKLIST_SECONDS;
use crate::config::{Access, KeyType};
use crate::error::{Context, Error, Result, System, ensure, error};
use crate::id::ClusterId;
use crate::parallel;

/// They are read as a file, since what is set by a call would win over `ceph.conf`. Ceph's own lines would break a
/// stream of JSON logs.
const DEFAULTS: &str = "[global]
client_mount_timeout = 10
rados_mon_op_timeout = 15
rados_osd_op_timeout = 30
log_to_stderr = false
err_to_stderr = false
";
const FIXED: [(&str, &str); 4] = [
    ("rbd_cache", "false"),
    // One ceph.conf serves all clusters, so it must not say which one this is.
    ("fsid", "00000000-0000-0000-0000-000000000000"),
    ("mon_host_override", ""),
    ("keyring", "/dev/null"),
];

impl Cluster {
    pub(in crate::ceph) fn connect(access: &Access) -> Result<Self> {
        let config = &access.cluster;
        let mut configured = Self::configured(access, &config.monitors.to_string())?;
        configured.aliases.clone_from(&config.aliases);
        let cluster = configured.join().map_err(|cause| explain(access, &cause))?;
        if let Some(wanted) = &config.fsid {
            let found = cluster.fsid()?;
            ensure!(
                found == *wanted,
                Precondition,
                "the monitors of clusterID \"{}\" belong to fsid {found}, but the config says {wanted}",
                config.id
            );
        }
        Ok(cluster)
    }

    /// For a daemon, which has its monitors and its key from `CEPH_ARGS`, as Ceph's own programs do.
    pub fn connect_as_daemon(id: &ClusterId, user: &str) -> Result<Arc<Self>> {
        let cluster = Self::unconnected(id, user)?;
        cluster.read_conf(None).if_present()?;
        // SAFETY: null stands for the variable's usual name.
        cluster.check(unsafe { sys::rados_conf_parse_env(cluster.raw(), ptr::null()) }, "read CEPH_ARGS")?;
        cluster.set("rbd_cache", "false")?;
        Ok(Arc::new(cluster.join()?))
    }

    fn configured(access: &Access, monitors: &str) -> Result<Self> {
        let cluster = Self::unconnected(&access.cluster.id, &access.credentials.user)?;
        let mut defaults = File::from(memfd_create("defaults", MemfdFlags::CLOEXEC).context("make a file in memory")?);
        defaults.write_all(DEFAULTS.as_bytes()).context("write a file in memory")?;
        cluster.read_conf(Some(&format!("/proc/self/fd/{}", defaults.as_raw_fd())))?;
        cluster.read_conf(None).if_present()?;
        FIXED.into_iter().try_for_each(|(option, value)| cluster.set(option, value))?;
        // These two settings keep librbd from breaking an exclusive lock. The module `exclusive_lock` explains how.
        cluster.set("rbd_blocklist_on_break_lock", "true")?;
        cluster.set("rbd_blocklist_expire_seconds", &BLOCKLIST_SECONDS.to_string())?;
        cluster.set("mon_host", monitors)?;
        cluster.set("key", access.credentials.key_text().expose_secret())?;
        Ok(cluster)
    }

    /// `None` stands for wherever Ceph's programs look.
    fn read_conf(&self, path: Option<&str>) -> CephResult<()> {
        let path = path.map(c_string).transpose()?;
        // SAFETY: the path is null or outlives the call.
        let status =
            unsafe { sys::rados_conf_read_file(self.raw(), path.as_ref().map_or(ptr::null(), |path| path.as_ptr())) };
        self.check(status, "read ceph.conf").map(drop)
    }
}

fn explain(access: &Access, cause: &CephError) -> Error {
    let (id, user) = (&access.cluster.id, &access.credentials.user);
    if cause.is_denial() || (cause.errno == Errno::TIMEDOUT && some_monitor_refuses(access)) {
        return error!(
            Unauthenticated,
            "cluster \"{id}\" refused user {user:?}; check userID, userKey and the user's mon caps"
        );
    }
    let key_type = access.credentials.key_type();
    if cause.errno == Errno::INVAL && key_type != KeyType::Aes {
        return error!(
            Unauthenticated,
            "the key of user {user:?} is of the type {key_type}, which the driver's Ceph client, {}, cannot read; \
             use the driver's image or librados 19.2.6, 20.2.4 or later, or give the user a key of the type aes",
            library_version()
        );
    }
    error!(Unavailable, "{cause}; check the monitors {}", access.cluster.monitors).caused_by(System::Ceph)
}

/// librados reports a refusal only when every address has refused, and a dead one never does.
fn some_monitor_refuses(access: &Access) -> bool {
    let addresses = access.cluster.monitors.one_by_one();
    let refuses = |(socket, spelling): (_, String)| {
        TcpStream::connect_timeout(&socket, Duration::from_secs(1)).is_ok()
            && Cluster::configured(access, &spelling).is_ok_and(|cluster| {
                // Over msgr1, Ceph 20 takes 3 s to refuse.
                let joined = cluster.set("client_mount_timeout", "5").and_then(|()| cluster.join());
                joined.is_err_and(|cause| cause.is_denial())
            })
    };
    addresses.len() > 1 && parallel::map(addresses, 16, refuses).contains(&true)
}

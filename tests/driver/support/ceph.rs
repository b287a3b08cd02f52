//! Real Ceph clusters, which the tests inspect and change with Ceph's own programs.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU16, Ordering};
use std::{env, fs};

use rustix::process::{Pid, Signal, kill_process};

use super::{eventually, output_of};

pub fn lab_dir() -> PathBuf {
    env::var_os("RBD_CSI_LAB").expect("these tests need the Ceph that scripts/test starts; run that").into()
}

pub struct Cluster {
    pub dir: PathBuf,
    is_own: bool,
}

impl Cluster {
    /// Returns the shared IPv4 cluster. It serves msgr1 and msgr2 on ports that are not the defaults.
    pub fn main() -> Self {
        Self { dir: lab_dir().join("main"), is_own: false }
    }

    /// Returns the shared IPv6 cluster. It serves only msgr2, on the default port.
    pub fn ipv6() -> Self {
        Self { dir: lab_dir().join("ipv6"), is_own: false }
    }

    /// Starts a private cluster for a test that disturbs Ceph. The cluster has its own loopback address and the default
    /// ports, and is killed when the value is dropped.
    pub fn own(options: &[&str]) -> Self {
        static NEXT: AtomicU16 = AtomicU16::new(10);
        let ip = format!("127.0.0.{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let dir = lab_dir().join(&ip);
        // An earlier run in the same lab may have left this directory behind.
        let _ = fs::remove_dir_all(&dir);
        let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("scripts/lab/ceph");
        output_of(Command::new(script).arg(&dir).args([&ip, "3300"]).args(options));
        Self { dir, is_own: true }
    }

    /// Returns a second handle for the same cluster. Dropping that handle does not stop the cluster.
    pub fn borrowed(&self) -> Self {
        Self { dir: self.dir.clone(), is_own: false }
    }

    pub fn file(&self, name: &str) -> String {
        fs::read_to_string(self.dir.join(name)).unwrap().trim().to_owned()
    }

    /// Returns the monitor's address for the protocol `v1` or `v2`, in the form `v2:ADDRESS:PORT`.
    pub fn monitor(&self, protocol: &str) -> String {
        let vector = self.file("monitors");
        vector[1..vector.len() - 1].split(',').find(|address| address.starts_with(protocol)).unwrap().to_owned()
    }

    /// Runs a shell script as the admin.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        output_of(&mut self.command(script))
    }

    fn command(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        command.args(["-eo", "pipefail", "-c", script]).env("CEPH_CONF", self.dir.join("ceph.conf"));
        command
    }

    /// Lists the objects in every namespace of the pool, except for the bookkeeping objects that stay after the last
    /// image has gone.
    pub fn objects(&self, pool: &str) -> Vec<String> {
        let listing = self.sh(&format!("rados -p {pool} --all ls"));
        let names = listing.lines().filter_map(|line| line.split_whitespace().last());
        names
            .filter(|name| {
                !["rbd_directory", "rbd_info", "rbd_trash", "rbd_namespace", "rbd_group_directory"].contains(name)
                    && !["rbd_csi_groups", "rbd_mirroring", "rbd_task"].contains(name)
            })
            // ceph-csi never removes the directory objects of its journal either.
            .filter(|name| !["csi.volumes.", "csi.snaps.", "csi.groups."].iter().any(|start| name.starts_with(start)))
            .map(str::to_owned)
            .collect()
    }

    /// Runs `work`. Returns how many operations the cluster's only OSD received meanwhile, including failed operations,
    /// and how many bytes the OSD sent.
    pub fn cost_of(&self, work: impl FnOnce()) -> (u64, u64) {
        let read = || {
            let script =
                "ceph daemon osd.0 perf dump | jq -c '.osd | [.op_before_queue_op_lat.avgcount, .op_out_bytes]'";
            serde_json::from_str::<(u64, u64)>(&self.sh(script)).unwrap()
        };
        let before = read();
        work();
        let after = read();
        (after.0 - before.0, after.1 - before.1)
    }

    /// Opens an image in another Ceph client, which watches the image until the returned value is dropped.
    pub fn hold(&self, spec: &str) -> Holder {
        let mut child = self
            .command(&format!("exec rbd watch {spec}"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        eventually("the image is watched", || self.sh(&format!("rbd status {spec}")).contains("watcher="));
        Holder(child)
    }

    pub fn signal(&self, daemon: &str, signal: Signal) {
        assert!(self.is_own, "other tests share this cluster");
        if let Ok(pid) = fs::read_to_string(self.dir.join(format!("{daemon}.pid"))) {
            let _ = kill_process(Pid::from_raw(pid.trim().parse().unwrap()).unwrap(), signal);
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.is_own {
            ["mon", "mgr", "osd.0", "osd.1", "osd.2"].into_iter().for_each(|daemon| self.signal(daemon, Signal::KILL));
        }
    }
}

/// A Ceph client that has an image open.
pub struct Holder(Child);

impl Holder {
    /// Kills the client without closing the image, so that its watch stays until Ceph times it out.
    pub fn kill(mut self) {
        self.0.kill().unwrap();
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        let _ = self.0.wait();
    }
}

/// Returns whether this machine's Ceph supports keys of the type aes256k.
pub fn ceph_has_new_keys() -> bool {
    super::shell("ceph-authtool --help 2>&1 || true").contains("--key-type")
}

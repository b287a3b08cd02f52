//! Two clusters that mirror a pool to each other. Both clusters have the same clusterID.

use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{Lab, eventually};

pub struct Sites {
    pub labs: [Lab; 2],
    daemons: Vec<Child>,
}

impl Sites {
    /// Sets up mirroring between the clusters of the two labs. The pool has the same name on both sites, but different
    /// pool numbers.
    pub fn new(mut labs: [Lab; 2]) -> Self {
        let (pool, token) = (format!("{}-mirrored", labs[0].instance), labs[0].path("token"));
        for filler in ["one", "two"] {
            labs[1].new_pool(filler);
        }
        labs[1].instance = labs[0].instance.clone();
        for lab in &mut labs {
            lab.pool.clone_from(&pool);
            lab.sh(&format!(
                "ceph osd pool create {pool} 1; rbd pool init {pool}; rbd mirror pool enable {pool} image"
            ));
        }
        labs[0].sh(&format!("rbd mirror pool peer bootstrap create --site-name a {pool} >{token:?}"));
        labs[1].sh(&format!("rbd mirror pool peer bootstrap import --site-name b {pool} {token:?}"));
        let daemons = labs.iter().map(daemon).collect();
        Self { labs, daemons }
    }

    /// Sends a signal to all daemons of a site. To the other site, stopped daemons look like a power cut.
    pub fn signal(&self, site: usize, signal: Signal) {
        ["mon", "mgr", "osd.0"].into_iter().for_each(|name| self.labs[site].cluster.signal(name, signal));
        self.signal_daemon(site, signal);
    }

    pub fn signal_daemon(&self, site: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.daemons[site]), signal).unwrap();
    }

    pub fn restart_daemon(&mut self, site: usize) {
        self.daemons[site].kill().and(self.daemons[site].wait()).unwrap();
        self.daemons[site] = daemon(&self.labs[site]);
    }

    /// Takes a mirror snapshot on the site `primary`, and waits until the other site has copied all of it.
    pub fn sync(&self, primary: usize, id: &str) {
        let spec = self.labs[primary].spec(id);
        let number = self.labs[primary].sh(&format!("rbd mirror image snapshot {spec} | grep -o '[0-9]*$'"));
        let copied = format!(".[].namespace | select(.primary_snap_id == {number} and .complete)");
        eventually("the mirror snapshot has been copied", || {
            std::thread::sleep(std::time::Duration::from_millis(500));
            !self.labs[1 - primary]
                .sh(&format!("rbd snap ls --all --format json {spec} | jq '{copied}' || true"))
                .is_empty()
        });
    }
}

fn daemon(lab: &Lab) -> Child {
    let conf = lab.path("mirror.conf");
    let settings =
        "[client]\nrbd_mirror_image_state_check_interval = 2\nrbd_mirror_pool_replayers_refresh_interval = 2";
    // With a fixed `public_addr`, the daemon could not reach the other site.
    let own = lab
        .cluster
        .file("ceph.conf")
        .lines()
        .filter(|line| !line.starts_with("public_addr"))
        .collect::<Vec<_>>()
        .join("\n");
    std::fs::write(&conf, format!("{own}\n{settings}\nlog_file = {}\n", lab.path("mirror.log").display())).unwrap();
    Command::new("rbd-mirror").arg("-f").env("CEPH_CONF", conf).stderr(Stdio::null()).spawn().unwrap()
}

impl Drop for Sites {
    fn drop(&mut self) {
        self.daemons.iter_mut().for_each(|daemon| drop(daemon.kill().and(daemon.wait())));
    }
}

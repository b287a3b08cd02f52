//! Reads and changes the cluster without the driver, through one process of `admin.py`.
//!
//! Starting the `rbd` or `ceph` program for each read would take most of the test's time.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::support::{Cluster, announce};

pub struct Admin {
    config: PathBuf,
    child: Child,
    replies: BufReader<ChildStdout>,
}

/// An image, by the present name of its pool.
#[derive(Clone, Debug)]
pub struct ImageSpec {
    pub pool: String,
    pub image: String,
}

impl std::fmt::Display for ImageSpec {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.pool, self.image)
    }
}

/// The monitor numbers its clients in the order in which they connect.
#[derive(Clone, Copy)]
pub struct ClientId(u64);

impl Admin {
    pub fn connect(cluster: &Cluster) -> Self {
        Self::start(cluster.dir.join("ceph.conf"))
    }

    fn start(config: PathBuf) -> Self {
        // Debian's ceph-common installs the modules for this interpreter.
        let mut command = Command::new("/usr/bin/python3");
        command.args(["-X", "faulthandler", "-c", include_str!("admin.py")]).arg(&config);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap());
        Self { config, child, replies }
    }

    /// Returns an empty line if the process has ended.
    fn exchange(&mut self, request: &Value) -> String {
        let mut line = String::new();
        if writeln!(self.child.stdin.as_mut().unwrap(), "{request}").is_ok() {
            self.replies.read_line(&mut line).unwrap();
        }
        line
    }

    #[track_caller]
    fn ask(&mut self, request: Value) -> (Value, Vec<u8>) {
        let mut line = self.exchange(&request);
        // Python has been seen to crash inside the libraries of Ceph 16. A read is safe to repeat.
        if line.is_empty() && ["read", "read_snapshot", "describe"].iter().any(|method| request[0] == *method) {
            announce(&format!("admin.py has ended during {request}, and is started again"));
            *self = Self::start(self.config.clone());
            line = self.exchange(&request);
        }
        let mut reply: Value = serde_json::from_str(&line).expect("admin.py has ended");
        assert!(reply["error"].is_null(), "{request} failed: {}", reply["error"]);
        let mut bytes = vec![0; reply["bytes"].as_u64().unwrap() as usize];
        self.replies.read_exact(&mut bytes).unwrap();
        (reply["result"].take(), bytes)
    }

    pub fn read(&mut self, spec: &ImageSpec) -> Vec<u8> {
        self.ask(json!(["read", spec.pool, spec.image])).1
    }

    /// The snapshot may be on the image or on its tombstone. With `id`, that image must have a record of the ID.
    pub fn read_snapshot(&mut self, spec: &ImageSpec, snapshot: &str, id: Option<&str>) -> Vec<u8> {
        self.ask(json!(["read_snapshot", spec.pool, spec.image, snapshot, id])).1
    }

    /// Returns null if the image has no record.
    pub fn record(&mut self, spec: &ImageSpec) -> Value {
        self.ask(json!(["describe", spec.pool, spec.image])).0["record"].take()
    }

    pub fn has_parent(&mut self, spec: &ImageSpec) -> bool {
        !self.ask(json!(["describe", spec.pool, spec.image])).0["parent"].is_null()
    }

    /// Discards the range if the byte is 0.
    pub fn fill(&mut self, spec: &ImageSpec, range: &std::ops::Range<usize>, byte: u8) {
        self.ask(json!(["fill", spec.pool, spec.image, range.start, range.len(), byte]));
    }

    /// Writes the file over the start of the image.
    pub fn write_file(&mut self, spec: &ImageSpec, file: &Path) {
        self.ask(json!(["write_file", spec.pool, spec.image, file]));
    }

    /// Makes the image be in use until [`Self::close_image`].
    pub fn open_image(&mut self, spec: &ImageSpec) {
        self.ask(json!(["open", spec.pool, spec.image]));
    }

    pub fn close_image(&mut self) {
        self.ask(json!(["close"]));
    }

    /// Runs the command that `move` prints for each old image that it retains. An image that has clones stays.
    pub fn remove_old_images(&mut self, pool: &str) {
        self.ask(json!(["remove_old_images", pool]));
    }

    pub fn create_pool(&mut self, pool: &str) {
        self.ask(json!(["command", {"prefix": "osd pool create", "pool": pool, "pg_num": 1}]));
    }

    pub fn rename_pool(&mut self, old: &str, new: &str) {
        self.ask(json!(["command", {"prefix": "osd pool rename", "srcpool": old, "destpool": new}]));
    }

    pub fn delete_pool(&mut self, pool: &str) {
        let command =
            json!({"prefix": "osd pool delete", "pool": pool, "pool2": pool, "yes_i_really_really_mean_it": true});
        self.ask(json!(["command", command]));
    }

    /// Every process that starts later gets a larger ID.
    pub fn next_client_id(&mut self) -> ClientId {
        ClientId(self.ask(json!(["next_client_id"])).0.as_u64().unwrap())
    }

    /// Ends the leases of the clients from `first` on, which spares a wait of 15 s after a kill. The locks keep
    /// their holders, so the next process still has to fence the dead process.
    pub fn expire_leases(&mut self, first: ClientId) {
        self.ask(json!(["expire_leases", first.0]));
    }
}

impl Drop for Admin {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

//! The environment of one test: a pool, a config, credentials, and directories to mount volumes in.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::ceph::lab_dir;
use super::csi::CreateVolumeRequest;
use super::{Cluster, Driver, eventually, filesystem, image_of, in_guest, range, shell, strings};

/// The encryption passphrase of the tests. It ends with a newline, which is part of the passphrase.
pub const PASSPHRASE: &str = "correct horse battery\n";

/// The environment of one test. It starts drivers and commands with its own config, and inspects the test's pool.
pub struct Lab {
    dir: TempDir,
    pub cluster: Cluster,
    pub pool: String,
    pub mounter: &'static str,
    /// The `--instanceid` of the test's drivers. It keeps this test's image names apart from those of other tests.
    pub instance: String,
    /// Environment variables for the lab's drivers and commands.
    pub environment: Vec<(&'static str, String)>,
}

impl Lab {
    /// Creates a lab with a new pool in the shared IPv4 cluster.
    pub fn new() -> Self {
        let mut lab = Self::on(Cluster::main(), "rbd-fuse");
        lab.pool = lab.new_pool("pool");
        lab
    }

    /// Creates a lab with a private cluster. The test may disturb that cluster, and no other test's driver runs
    /// background jobs in it.
    pub fn alone(options: &[&str]) -> Self {
        Self::on(Cluster::own(options), "rbd-fuse")
    }

    /// Creates a lab that uses the pool `rbd`, which every cluster has from the start.
    pub fn on(cluster: Cluster, mounter: &'static str) -> Self {
        // The directory is not removed on drop, because volumes may still be mounted in it after a failure.

        let dir = tempfile::Builder::new()
            .prefix("t")
            .disable_cleanup(true)
            .tempdir_in(if in_guest() { "/run".into() } else { lab_dir() })
            .unwrap();
        let instance = dir.path().file_name().unwrap().to_str().unwrap().to_owned();
        let lab = Self { dir, cluster, pool: "rbd".to_owned(), mounter, instance, environment: Vec::new() };
        lab.write_config(&json!([entry("east", &lab.cluster)]));
        lab.write_credentials("east", &lab.cluster);
        lab
    }

    /// Creates another lab on the same cluster, with a new pool and a Ceph user that can reach only that pool.
    pub fn with_confined_pool(&self) -> Self {
        let mut lab = Self::on(self.cluster.borrowed(), self.mounter);
        lab.pool = lab.new_pool("pool");
        let (user, pool) = (&lab.instance, &lab.pool);
        let key = lab
            .sh(&format!("ceph auth get-or-create-key client.{user} mon 'profile rbd' osd 'profile rbd pool={pool}'"));
        for (name, value) in [("userID", user), ("userKey", &key)] {
            fs::write(lab.path("credentials/east").join(name), value).unwrap();
        }
        lab
    }

    /// Creates a pool and returns its full name. The pool is left as `ceph osd pool create` makes it, without `rbd pool
    /// init`.
    pub fn new_pool(&self, name: &str) -> String {
        let pool = format!("{}-{name}", self.instance);
        self.cluster.sh(&format!("ceph osd pool create {pool} 1"));
        pool
    }

    pub fn pool_number(&self, pool: &str) -> u32 {
        // The `ceph` program is slow to start in the guest. The tests there use the pool `rbd`, whose number is known.
        if pool == "rbd" {
            1
        } else {
            self.sh(&format!("ceph osd map {pool} any -f json | jq .pool_id")).parse().unwrap()
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write_config(&self, entries: &Value) {
        fs::write(self.path("config.new"), entries.to_string()).unwrap();
        fs::rename(self.path("config.new"), self.path("config.json")).unwrap();
    }

    pub fn write_credentials(&self, cluster_id: &str, cluster: &Cluster) {
        let dir = self.path("credentials").join(cluster_id);
        fs::create_dir_all(&dir).unwrap();
        for name in ["userID", "userKey"] {
            fs::copy(cluster.dir.join(name), dir.join(name)).unwrap();
        }
    }

    /// Writes the KMS config, and adds [`PASSPHRASE`] to the credentials.
    pub fn write_kms(&self, entries: &Value) {
        fs::write(self.path("kms.json"), entries.to_string()).unwrap();
        fs::write(self.path("credentials/east/encryptionPassphrase"), PASSPHRASE).unwrap();
    }

    pub fn command(&self) -> Command {
        let mut command = Driver::command();
        command.arg("--config").arg(self.path("config.json")).arg("--credentials").arg(self.path("credentials"));
        command.envs(self.environment.clone()).arg("--kms-config").arg(self.path("kms.json"));
        command.args(["--v=5", "--default-mounter", self.mounter, "--instanceid", &self.instance]);
        command
    }

    pub fn driver(&self) -> Driver {
        self.driver_with(|_| {})
    }

    pub fn driver_with(&self, adjust: impl FnOnce(&mut Command)) -> Driver {
        let mut command = self.command();
        adjust(&mut command);
        Driver::start(self.dir.path(), command)
    }

    /// Starts a driver that serves as the node plugin of the node `name`, and as a controller with fencing enabled.
    pub fn node(&self, name: &str) -> Driver {
        self.driver_with(|command| _ = command.args(["--enable-fencing", "--nodeid", name]))
    }

    /// Runs a command of the driver's program. Returns its exit code, its standard output and its standard error.
    pub fn operate(&self, arguments: &[&str]) -> (i32, String, String) {
        let output = self.command().arg("--v=0").args(arguments).output().unwrap();
        let [out, messages] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        (output.status.code().unwrap(), out, messages)
    }

    /// Runs a command of the driver's program, which must succeed, and returns its JSON output.
    #[track_caller]
    pub fn ask(&self, arguments: &[&str]) -> Value {
        let (code, out, messages) = self.operate(&[arguments, &["--output=json"]].concat());
        assert_eq!(code, 0, "{out}{messages}");
        serde_json::from_str(&out).unwrap()
    }

    /// Writes `byte` as the first byte of the image, so that a test can recognise the data later.
    pub fn mark(&self, id: &str, byte: u8) {
        self.mark_at(id, 0, byte);
    }

    /// Writes one byte to the image at `offset`.
    pub fn mark_at(&self, id: &str, offset: i64, byte: u8) {
        let escaped = |number: i64| number.to_le_bytes().map(|byte| format!("\\{byte:03o}")).concat();
        let (offset, length) = (escaped(offset), escaped(1));
        self.sh(&format!(
            "printf 'rbd diff v1\\nw{offset}{length}\\{byte:03o}e' | rbd import-diff --no-progress - {}",
            self.spec(id)
        ));
    }

    pub fn first_byte(&self, id: &str) -> u8 {
        self.sh(&format!("rbd export --no-progress {} - | (od -An -tu1 -N1; cat >/dev/null)", self.spec(id)))
            .parse()
            .unwrap()
    }

    /// Returns a request for an empty filesystem volume in the lab's pool.
    pub fn request(&self, name: &str, size: i64, parameters: &[(&str, &str)]) -> CreateVolumeRequest {
        CreateVolumeRequest {
            name: name.to_owned(),
            capacity_range: range(size, 0),
            volume_capabilities: vec![filesystem("")],
            parameters: strings(&[&[("clusterID", "east"), ("pool", &self.pool)], parameters].concat()),
            ..Default::default()
        }
    }

    /// Creates a staging directory, and returns it with a target path. Both paths start with `name`.
    pub fn spot(&self, name: &str) -> Spot {
        // The paths contain a space, because the mount table escapes spaces.
        let spot =
            Spot { staging: self.path(&format!("{name} staging")), target: self.path(&format!("{name} target")) };
        fs::create_dir_all(&spot.staging).unwrap();
        spot
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.cluster.sh(script)
    }

    /// Sends a signal to every rbd-fuse daemon that serves a staging path whose name starts with `spot`. It is no error
    /// if there is no such daemon.
    pub fn signal_daemons(&self, spot: &str, signal: &str) {
        shell(&format!("pgrep -f '^rbd-fuse.*{}/{spot}' | xargs -r kill -{signal} || true", self.instance));
    }

    /// Returns `POOL/IMAGE` for the volume, as the `rbd` program takes it.
    pub fn spec(&self, id: &str) -> String {
        format!("{}/{}", self.pool, image_of(id))
    }

    pub fn image_info(&self, id: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("rbd info --format json {}", self.spec(id)))).unwrap()
    }

    /// Returns the record that the driver keeps in the image's metadata.
    pub fn record(&self, id: &str) -> Value {
        serde_json::from_str(&self.sh(&format!("rbd image-meta get {} rbd-csi/volume", self.spec(id)))).unwrap()
    }

    pub fn edit_record(&self, id: &str, field: &str, value: &str) {
        let mut record = self.record(id);
        record[field] = value.into();
        self.sh(&format!("rbd image-meta set {} rbd-csi/volume '{record}'", self.spec(id)));
    }

    /// Removes the parameters, and so the retention, from the volume's record. The next delete then frees the volume.
    pub fn end_retention(&self, id: &str) {
        let mut record = self.record(id);
        record["parameters"] = json!({});
        self.sh(&format!("rbd image-meta set {} rbd-csi/volume '{record}'", self.spec(id)));
    }

    /// Counts the image's ancestors, including those in the trash.
    pub fn depth(&self, id: &str) -> usize {
        let (mut info, mut depth) = (self.image_info(id), 0);
        while let Some(parent) = info["parent"]["id"].as_str() {
            let command = format!("rbd info --format json --pool {} --image-id {parent}", info["parent"]["pool"]);
            (info, depth) = (serde_json::from_str(&self.sh(&command)).unwrap(), depth + 1);
        }
        depth
    }

    /// Fills the first `bytes` bytes of the image with one random byte value.
    pub fn fill_start(&self, id: &str, bytes: i64) {
        self.sh(&format!("rbd bench --io-type write --io-size 1M --io-threads 1 --io-total {bytes} {}", self.spec(id)));
    }

    /// Writes `bytes` bytes of one random byte value, in 16 runs that are spread over the image.
    pub fn fill(&self, id: &str, bytes: i64) {
        self.sh(&format!("rbd bench --io-type write --io-size 64K --io-total {bytes} {}", self.spec(id)));
    }

    pub fn checksum(&self, spec: &str) -> String {
        self.sh(&format!("rbd export --no-progress {spec} - | md5sum"))
    }

    /// Waits until the pool has no image, nothing in its trash, no object and no lock.
    #[track_caller]
    pub fn assert_pool_empties(&self) {
        let (pool, instance) = (&self.pool, &self.instance);
        let script = format!(
            "rbd ls {pool}; rbd trash ls --all {pool}
             for list in listomapkeys listxattr; do rados -p {pool} $list rbd_directory 2>/dev/null || true; done
             for kind in volumes snaps groups; do rados -p {pool} listomapkeys csi.$kind.{instance} 2>/dev/null || true; done"
        );
        let mut shown = String::new();
        eventually("the pool is as it began", || {
            let left = self.cluster.objects(pool).join(" ") + &self.sh(&script);
            if left != shown {
                println!("left in the pool: {left}");
                shown = left;
            }
            shown.is_empty()
        });
    }
}

/// Returns the entry of the driver's config for this cluster.
pub fn entry(cluster_id: &str, cluster: &Cluster) -> Value {
    json!({"clusterID": cluster_id, "monitors": [cluster.file("monitors")]})
}

/// The staging path and the target path at which one workload uses a volume.
pub struct Spot {
    pub staging: PathBuf,
    pub target: PathBuf,
}

impl Spot {
    /// Returns the paths of a second workload on the same node. It has the same staging path and another target path.
    pub fn sibling(&self, name: &str) -> Self {
        Self { staging: self.staging.clone(), target: self.target.with_extension(name) }
    }

    pub fn file(&self) -> PathBuf {
        self.target.join("file")
    }

    /// Asserts that the target path is gone and that the staging directory is empty.
    #[track_caller]
    pub fn assert_clear(&self) {
        assert!(!self.target.exists());
        assert_eq!(fs::read_dir(&self.staging).unwrap().count(), 0, "the staging directory is not empty");
    }
}

/// Returns the StorageClass parameters that encrypt a volume with the KMS entry `kms`.
pub fn encrypted(kms: &str) -> [(&str, &str); 3] {
    [("encrypted", "true"), ("encryptionKMSID", kms), ("csi.storage.k8s.io/pvc/namespace", "team")]
}

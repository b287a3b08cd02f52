//! A contender is a CSI driver or bare librbd that the benchmark measures. Each contender has its own pool.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

use crate::Result;
use crate::librbd::Pool;
use crate::process::Process;

pub const VOLUME_BYTES: u64 = 1 << 30;
pub const TIB: u64 = 1 << 40;

#[derive(Clone, Copy, Eq, PartialEq)]
pub enum Features {
    Layering,
    /// Ceph's default image features.
    All,
}

impl Features {
    pub fn names(self) -> &'static str {
        match self {
            Self::Layering => "layering",
            Self::All => "layering,exclusive-lock,object-map,fast-diff,deep-flatten",
        }
    }

    pub fn bits(self) -> u64 {
        match self {
            Self::Layering => 1,
            Self::All => 61,
        }
    }

    /// Returns the name under which the benchmark `work` is reported when it runs with these features.
    pub fn label(self, work: &str) -> String {
        if self == Self::All { format!("{work}, default features") } else { work.to_owned() }
    }
}

pub type Strings = BTreeMap<String, String>;

#[derive(Clone, Deserialize, Serialize)]
pub struct Volume {
    pub id: String,
    pub context: Strings,
}

impl Volume {
    pub fn image_name(&self) -> Result<&str> {
        Ok(self.context.get("imageName").ok_or("the volume's context has no imageName")?)
    }
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Blank,
    /// An empty volume with this size in bytes and these additional parameters.
    Shaped(u64, &'a [(&'a str, &'a str)]),
    Snapshot(&'a str),
    Volume(&'a Volume),
}

pub trait Provisioner: Sync {
    fn create(&self, source: Source<'_>) -> Result<Volume>;

    /// Takes a snapshot and returns its ID.
    fn snapshot(&self, volume: &Volume) -> Result<String>;

    fn delete(&self, volume: &Volume) -> Result<()>;

    /// Lists all pages of volumes, and returns the number of volumes.
    fn list(&self) -> Result<usize>;

    /// Counts the bytes that have changed from one snapshot to the other.
    fn changed_bytes(&self, _base: &str, _target: &str) -> Result<u64> {
        Err("it does not track changes".into())
    }

    /// Empties the trash. A CSI driver does that by itself after `delete`, so the default does nothing.
    fn purge(&self) -> Result<()> {
        Ok(())
    }

    /// Deletes the volume in the way that frees its space soonest.
    fn delete_and_purge(&self, volume: &Volume) -> Result<()> {
        self.delete(volume)
    }
}

pub struct Contender {
    pub name: String,
    pub provisioner: Box<dyn Provisioner>,
    pub process: Option<Process>,
    /// The contender's pool, opened through the benchmark's own connection to Ceph.
    pub pool: Pool,
    pub node: Option<NodeAccess>,
    /// The volume that `stage` has formatted.
    pub formatted: OnceCell<Volume>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct NodeAccess {
    pub endpoint: String,
    pub secrets: Strings,
}

/// Returns a new name. The names are as long and as evenly scattered as the names that Kubernetes' sidecars generate.
pub fn new_name(prefix: &str) -> String {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    let scattered = (serial as u32).wrapping_mul(0x9e37_79b9);
    format!("{prefix}-{scattered:08x}-0000-4000-8000-{:012x}", std::process::id())
}

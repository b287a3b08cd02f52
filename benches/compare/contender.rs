//! What is measured: something that makes volumes, with a pool of its own.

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
    /// Ceph's defaults.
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

    /// The name of a work with these.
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
    /// Blank too, with this size and these further parameters.
    Shaped(u64, &'a [(&'a str, &'a str)]),
    Snapshot(&'a str),
    Volume(&'a Volume),
}

pub trait Provisioner: Sync {
    fn create(&self, source: Source<'_>) -> Result<Volume>;

    /// Returns the snapshot's ID.
    fn snapshot(&self, volume: &Volume) -> Result<String>;

    fn delete(&self, volume: &Volume) -> Result<()>;

    /// Counts the volumes, through all pages.
    fn list(&self) -> Result<usize>;

    /// Counts the bytes that have changed from one snapshot to the other.
    fn changed_bytes(&self, _base: &str, _target: &str) -> Result<u64> {
        Err("it does not track changes".into())
    }

    /// Does what a driver does by itself after `delete`.
    fn purge(&self) -> Result<()> {
        Ok(())
    }

    /// The shortest way to free space.
    fn delete_and_purge(&self, volume: &Volume) -> Result<()> {
        self.delete(volume)
    }
}

pub struct Contender {
    pub name: String,
    pub provisioner: Box<dyn Provisioner>,
    pub process: Option<Process>,
    /// Through the benchmark's own connection.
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

/// As long as the names that Kubernetes' sidecars make, and as scattered.
pub fn new_name(prefix: &str) -> String {
    static SERIAL: AtomicUsize = AtomicUsize::new(0);
    let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
    let scattered = (serial as u32).wrapping_mul(0x9e37_79b9);
    format!("{prefix}-{scattered:08x}-0000-4000-8000-{:012x}", std::process::id())
}

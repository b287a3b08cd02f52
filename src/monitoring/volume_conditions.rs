//! Checks the staged volumes from time to time, as NodeGetVolumeStats does, so that no scrape waits for a read.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::error::Result;
use crate::node::{self, Node, NodePath, Staging};
use crate::parallel;
use crate::periodic::{NextRun, PeriodicTask};

const TICK: Duration = Duration::from_secs(3);
const INTERVAL: Duration = Duration::from_secs(20);
const CHECKS_AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
pub struct Condition {
    /// The reason, if anything is wrong.
    pub trouble: Option<&'static str>,
    pub is_fenced: bool,
    pub size: Option<u64>,
    /// Only of a filesystem.
    pub used: Option<u64>,
    checked_at: Instant,
}

/// By handle and device, so that a new staging starts anew.
#[derive(Clone, Default)]
pub struct VolumeConditions(Arc<Mutex<HashMap<(String, String), Condition>>>);

fn key(staging: &Staging) -> (String, String) {
    (staging.handle.to_string(), staging.mapping.device.to_string())
}

impl VolumeConditions {
    pub fn start(node: Arc<Node>, driver_name: &str) -> Result<Self> {
        let conditions = Self::default();
        let shared = conditions.clone();
        let driver_name = driver_name.to_owned();
        PeriodicTask::new("conditions", TICK).spawn(move || {
            match node::stagings(&driver_name) {
                Ok(stagings) => shared.refresh(&node, stagings),
                Err(error) => tracing::debug!("cannot look for staged volumes: {error}"),
            }
            NextRun::AfterInterval
        })?;
        Ok(conditions)
    }

    /// `None` until it has been checked.
    pub fn of(&self, staging: &Staging) -> Option<Condition> {
        self.0.lock().get(&key(staging)).copied()
    }

    fn refresh(&self, node: &Node, mut stagings: Vec<Staging>) {
        let staged: Vec<_> = stagings.iter().map(key).collect();
        self.0.lock().retain(|key, _| staged.contains(key));
        stagings.retain(|staging| self.of(staging).is_none_or(|condition| condition.checked_at.elapsed() >= INTERVAL));
        parallel::map(stagings, CHECKS_AT_ONCE, |staging| self.check(node, &staging));
    }

    fn check(&self, node: &Node, staging: &Staging) {
        let path = NodePath::from_mount_table(staging.directory.join(staging.handle.file_name()));
        // It has just been unstaged.
        let Ok(stats) = node::volume_stats(node, Some(&path), &staging.handle) else { return };
        let (trouble, earlier) = (stats.trouble.as_ref().map(|trouble| trouble.reason), self.of(staging));
        if let Some(new) = stats.trouble.as_ref().filter(|_| earlier.and_then(|earlier| earlier.trouble) != trouble) {
            tracing::warn!(volume = %staging.handle, "it is unhealthy ({}): {}", new.reason, new.message);
        }
        let is_fenced = trouble.is_some()
            && (earlier.is_some_and(|earlier| earlier.is_fenced) || node::is_fenced(node, &staging.handle));
        let (size, used) = (
            stats.bytes.as_ref().map(|bytes| bytes.total),
            stats.bytes.filter(|_| stats.inodes.is_some()).map(|bytes| bytes.used),
        );
        self.0.lock().insert(key(staging), Condition { trouble, is_fenced, size, used, checked_at: Instant::now() });
    }
}

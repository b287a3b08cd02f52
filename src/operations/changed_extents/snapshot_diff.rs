//! The extents that changed-block tracking reports for a snapshot. They are not widened to whole objects.

use super::history::History;
use crate::ceph::{Extent, Image, merged};
use crate::error::Result;
use crate::store::FoundSnapshot;

/// A way to compare a target snapshot with an optional base snapshot. Each method takes both snapshots as opened
/// images.
pub struct SnapshotDiff {
    /// `None` if there is no base, or if librbd cannot compare the two snapshots.
    history: Option<History>,
}

impl SnapshotDiff {
    pub fn between(base: Option<&FoundSnapshot>, target: &FoundSnapshot) -> Result<Self> {
        let Some(base) = base else { return Ok(Self { history: None }) };
        Ok(Self { history: History::between(base, target)? })
    }

    /// Returns a cheap upper bound of the changes, so that a caller can skip the windows that have none.
    pub fn footprint(&self, base: Option<&Image>, target: &Image) -> Result<Vec<Extent>> {
        if let Some(history) = &self.history {
            return history.footprint();
        }
        let mut extents = Vec::new();
        if let Some(base) = base {
            extents = base.footprint(true)?;
        }
        extents.extend(target.footprint(true)?);
        Ok(extents)
    }

    /// Returns the changes within `window`, in order. Without a base, it returns the allocated extents.
    pub fn changes_in(&self, window: Extent, base: Option<&Image>, target: &Image) -> Result<Vec<Extent>> {
        if let Some(history) = &self.history {
            return history.changed(window);
        }
        // Every extent that has changed is allocated in the base or in the target.
        let mut extents = Vec::new();
        if let Some(base) = base {
            extents = base.allocated(window.start..window.end.min(base.size()?))?;
        }
        extents.extend(target.allocated(window)?);
        Ok(merged(extents))
    }
}

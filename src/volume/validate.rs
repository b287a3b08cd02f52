//! ValidateVolumeCapabilities.

use super::{Capability, Class, Context, Limits, Volumes};
use crate::config::Secrets;
use crate::error::Result;
use crate::legacy::VolumeRef;

/// What the caller takes a volume for.
pub struct Expectation {
    pub capabilities: Vec<Capability>,
    pub context: Context,
    pub class: Option<Class>,
    pub limits: Limits,
}

impl Volumes {
    /// Why the volume is not as expected, if it is not. An expectation that no volume could meet
    /// comes as an error, and counts only if the volume exists.
    pub fn validate(&self, id: &VolumeRef, expected: Result<Expectation>, secrets: &Secrets) -> Result<Option<String>> {
        let (_, stored) = self.backend.live_volume(id, None, secrets)?;
        let Expectation { capabilities, context, class, limits } = match expected {
            Ok(expected) => expected,
            Err(objection) => return Ok(Some(objection.message)),
        };
        let minimum = Capability::minimum_bytes(&capabilities);
        let too_small = (stored.capacity() < minimum).then(|| format!("that filesystem needs {minimum} bytes"));
        let misplaced = match id {
            VolumeRef::Own(id) => context.contradiction(id, stored.pool.name(), &stored.name),
            // ceph-csi's attributes repeat the class, whose pool need not be the volume's.
            VolumeRef::Legacy(_) => None,
        };
        let present = stored.record.as_ref().map(|record| record.limits.clone()).unwrap_or_default();
        let other_limits =
            (present.updated(&limits).as_ref() != Ok(&present)).then(|| format!("its limits are {present}"));
        Ok(too_small.or(misplaced).or(other_limits).or_else(|| stored.differs_from(&class?)))
    }
}

//! ValidateVolumeCapabilities.

use super::describe::difference_from_class;
use crate::config::Secrets;
use crate::error::Result;
use crate::id::VolumeRef;
use crate::operations::Controller;
use crate::params::{Capability, Class, Context, Limits};
use crate::resolve;

/// What the caller takes a volume for.
pub struct Expectation {
    pub capabilities: Vec<Capability>,
    pub context: Context,
    pub class: Option<Class>,
    pub limits: Limits,
}

/// Why the volume is not as expected, if it is not. An expectation that no volume could meet
/// comes as an error, and counts only if the volume exists.
pub fn validate_volume(
    controller: &Controller,
    id: &VolumeRef,
    expected: Result<Expectation>,
    secrets: &Secrets,
) -> Result<Option<String>> {
    let (_, image) = resolve::require_or_adopt(&controller.backend, id, None, secrets)?;
    let Expectation { capabilities, context, class, limits } = match expected {
        Ok(expected) => expected,
        Err(objection) => return Ok(Some(objection.message)),
    };
    let minimum = Capability::minimum_bytes(&capabilities);
    let too_small = (image.capacity() < minimum).then(|| format!("that filesystem needs {minimum} bytes"));
    let misplaced = match id {
        VolumeRef::Own(id) => context.contradiction(id, image.pool.cluster().id(), image.pool.name(), &image.name),
        // ceph-csi's attributes repeat the class, whose pool need not be the volume's.
        VolumeRef::CephCsi(_) => None,
    };
    let present = image.record.as_ref().map(|record| record.limits.clone()).unwrap_or_default();
    let other_limits = (present.updated(&limits).as_ref() != Ok(&present)).then(|| format!("its limits are {present}"));
    Ok(too_small.or(misplaced).or(other_limits).or_else(|| difference_from_class(&image, &class?)))
}

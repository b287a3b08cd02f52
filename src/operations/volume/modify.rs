//! ControllerModifyVolume: changes a volume's I/O limits. One write changes both the record and librbd's settings.

use crate::config::Secrets;
use crate::error::Result;
use crate::id::VolumeRef;
use crate::operations::Controller;
use crate::params::MutableParameters;
use crate::store::lifecycle;
use crate::{progress, resolve};

pub fn modify_volume(
    controller: &Controller,
    id: &VolumeRef,
    changes: &MutableParameters,
    secrets: &Secrets,
) -> Result<()> {
    let MutableParameters { limits } = changes;
    let (_, mut image) = resolve::require_or_adopt(&controller.backend, id, None, secrets)?;
    let limits = image.own_record()?.limits.updated(limits)?;
    image.ensure_not_secondary(&image.open_without_watch()?)?;
    progress::ensure_caller_is_waiting()?;
    lifecycle::set_limits(&mut image, limits)
}

//! Asks the next staging of a volume to repair its filesystem by force, or withdraws that request.

use crate::config::Secrets;
use crate::error::Result;
use crate::operations::Controller;
use crate::operations::catalog::FoundVolume;
use crate::store::volume::repair;

/// Returns the name of the RBD snapshot that the staging will take before the repair.
pub fn request_repair(controller: &Controller, volume: &FoundVolume, secrets: &Secrets) -> Result<String> {
    let (_, image) = volume.adopt(&controller.backend, secrets)?;
    repair::request(&image)
}

pub fn cancel_repair(controller: &Controller, volume: &FoundVolume, secrets: &Secrets) -> Result<()> {
    let (_, image) = volume.adopt(&controller.backend, secrets)?;
    repair::end(&image)
}

//! `flatten`: the result of the operation, as the command prints it.

use serde::Serialize;

use super::reports::catalogue::VolumeSummary;
use crate::error::Result;
use crate::operations::flatten_volume;
use crate::store::VolumeImage;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FlattenReport {
    #[serde(flatten)]
    pub volume: VolumeSummary,
    pub dry_run: bool,
    pub parents: Vec<String>,
    pub clones: Vec<String>,
    pub data_bytes: u64,
}

pub fn flatten(volume: VolumeSummary, image: VolumeImage, dry_run: bool) -> Result<FlattenReport> {
    let done = flatten_volume(&volume.with_image(image), dry_run)?;
    Ok(FlattenReport { volume, dry_run, parents: done.parents, clones: done.clones, data_bytes: done.data_bytes })
}

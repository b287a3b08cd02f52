//! `release`: chooses the nodes to release, and describes the results.

use serde::Serialize;

use super::reports::catalogue::VolumeSummary;
use crate::error::Result;
use crate::operations::release_volume;
use crate::store::VolumeImage;
use crate::store::nodes::attachments;

#[derive(Serialize)]
pub struct Released {
    #[serde(flatten)]
    pub volume: VolumeSummary,
    /// The node's clients that had the image open.
    pub interrupted: Vec<String>,
}

/// Unpublishes one volume from one node.
pub fn release(volume: VolumeSummary, image: VolumeImage, node: &str, force: bool) -> Result<Released> {
    let users = release_volume(&volume.with_image(image), node, force)?;
    Ok(Released { volume, interrupted: users.iter().map(ToString::to_string).collect() })
}

/// The result of releasing one volume from one node.
#[derive(Serialize)]
pub struct NodeRelease {
    #[serde(flatten)]
    pub volume: VolumeSummary,
    pub node: String,
    pub refusal: Option<String>,
}

/// Releases each volume from the nodes in `named`, or from all of its nodes if `named` is empty.
/// A refusal is recorded in the result, and does not stop the other releases.
pub fn release_nodes(
    volumes: Vec<(VolumeSummary, VolumeImage)>,
    named: &[String],
    force: bool,
) -> Result<Vec<NodeRelease>> {
    let mut releases = Vec::new();
    for (volume, image) in volumes {
        for node in attachments::read(&image)?.nodes() {
            if !named.is_empty() && !named.contains(&node) {
                continue;
            }
            let refusal = match release(volume.clone(), image.clone(), &node, force) {
                Ok(_) => None,
                Err(error) => Some(error.message),
            };
            releases.push(NodeRelease { volume: volume.clone(), node, refusal });
        }
    }
    Ok(releases)
}

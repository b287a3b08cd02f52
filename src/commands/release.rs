//! `release`: chooses the nodes to release, and describes the results.

use serde::Serialize;

use super::reports::catalogue::Summary;
use crate::error::Result;
use crate::operations::release_volume;
use crate::store::VolumeImage;
use crate::store::nodes::attachments;

#[derive(Serialize)]
pub struct Released {
    #[serde(flatten)]
    pub volume: Summary,
    /// The node's clients that had the image open.
    pub interrupted: Vec<String>,
}

pub fn release((volume, image): (Summary, VolumeImage), node: &str, force: bool) -> Result<Released> {
    let users = release_volume(&volume.with_image(image), node, force)?;
    Ok(Released { volume, interrupted: users.iter().map(ToString::to_string).collect() })
}

#[derive(Serialize)]
pub struct NodeRelease {
    #[serde(flatten)]
    pub volume: Summary,
    pub node: String,
    pub refusal: Option<String>,
}

/// From all nodes, if none is named. One refusal keeps no other volume from its turn.
pub fn release_nodes(volumes: Vec<(Summary, VolumeImage)>, named: &[String], force: bool) -> Result<Vec<NodeRelease>> {
    let mut releases = Vec::new();
    for (volume, image) in volumes {
        for node in
            attachments::read(&image)?.nodes().into_iter().filter(|node| named.is_empty() || named.contains(node))
        {
            let refusal = release((volume.clone(), image.clone()), &node, force).err().map(|error| error.message);
            releases.push(NodeRelease { volume: volume.clone(), node, refusal });
        }
    }
    Ok(releases)
}

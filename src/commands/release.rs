//! `release`: takes a volume from a node, but from one that is using it only by force.

use serde::Serialize;

use super::reports::catalogue::Summary;
use crate::error::{Result, ensure};
use crate::store::nodes::attachments;
use crate::store::{User, VolumeImage, release_from, users_of, with_mapping_lock};

#[derive(Serialize)]
pub struct Released {
    #[serde(flatten)]
    pub volume: Summary,
    /// The node's clients that had the image open.
    pub interrupted: Vec<String>,
}

pub fn release((volume, image): (Summary, VolumeImage), node: &str, force: bool) -> Result<Released> {
    // No staging can slip in between the look at the users and the fence.
    let users = with_mapping_lock(&image, || {
        let attachments = attachments::read(&image)?;
        ensure!(
            attachments.nodes().contains(node),
            NotFound,
            "node {node} does not have the volume; `rbd-csi inspect` shows which does"
        );
        let mut users = users_of(&image, &image.peek()?)?;
        users.retain(|user| user.node.as_deref() == Some(node));
        let is_shared = |user: &User| attachments.clients.get(&user.watcher.client).is_some_and(|note| !note.fenceable);
        let others = if users.iter().any(is_shared) {
            " Its client is shared, so the node's other volumes would fail too."
        } else {
            ""
        };
        ensure!(
            force || users.is_empty(),
            Precondition,
            "{} is in use by {}. A release would make that I/O fail, and lose what the node has not synced.{others} \
             Stop the workload first, or add --force",
            volume.title(),
            User::list(&users)
        );
        release_from(&image, node, &users.iter().map(|user| user.watcher.clone()).collect::<Vec<_>>()).map(|()| users)
    })?;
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

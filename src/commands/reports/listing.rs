//! `volumes`: each volume with its space and its nodes.

use serde::Serialize;

use super::catalogue::{Summary, search_volumes};
use crate::commands::Scope;
use crate::error::Result;
use crate::operations::catalog::Found;
use crate::session::Backend;
use crate::store::nodes::attachments;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedVolume {
    #[serde(flatten)]
    pub summary: Summary,
    /// Its own objects, each counted whole.
    pub used_bytes: Option<u64>,
    /// What only its snapshots hold.
    pub snapshot_bytes: Option<u64>,
    /// Those that have it staged, or that it is published to.
    pub nodes: Vec<String>,
}

/// Only those that are wanted are measured, and only `with_space`.
pub fn list_volumes(
    backend: &Backend,
    scope: &Scope,
    is_wanted: impl Fn(&ListedVolume) -> bool,
    with_space: bool,
) -> Result<Found<ListedVolume>> {
    let mut all = Vec::new();
    let Found { entries, unreadable } = search_volumes(backend, scope)?;
    for (summary, image) in entries {
        let nodes =
            attachments::as_read(&image).inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default().nodes();
        let listed = ListedVolume { summary, used_bytes: None, snapshot_bytes: None, nodes: Vec::from_iter(nodes) };
        all.extend(is_wanted(&listed).then_some((listed, image)));
    }
    let own = all.iter().map(|(listed, _)| &listed.summary).filter(|volume| volume.own_instance);
    scope.membership.ensure_clear(own.map(|volume| volume.cluster_name.as_deref()))?;
    all.retain(|(listed, _)| scope.membership.admits(listed.summary.cluster_name.as_deref()));
    all.sort_by_cached_key(|(ListedVolume { summary, .. }, _)| {
        (summary.namespace.clone(), summary.claim.clone(), summary.request_name.clone())
    });

    let (mut listed, images): (Vec<_>, Vec<_>) = all.into_iter().unzip();
    if with_space {
        for (volume, space) in listed.iter_mut().zip(scope.measure(&Vec::from_iter(&images))?) {
            (volume.used_bytes, volume.snapshot_bytes) = (Some(space.head), Some(space.total - space.head));
        }
    }
    Ok(Found { entries: listed, unreadable })
}

//! ControllerPublishVolume and ControllerUnpublishVolume, which change something only with `--enable-fencing`.
//!
//! A publish notes the node on the image, and then fences the clients that earlier unpublishes have spared.
//! It displaces a node whose clients Ceph has all blocklisted, since that node's orchestrator may be lost with it.

use crate::cephcsi::AllowedAccounts;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure};
use crate::id::VolumeRef;
use crate::operations::Controller;
use crate::params::{AccessMode, Context, Strings};
use crate::progress::ensure_awaited;
use crate::resolve;
use crate::resolve::finishing;
use crate::store::nodes::{attachments, fencing};
use crate::store::volume::torn_copy;
use crate::store::{
    Attachments, Fencing, Orchestrator, Publication, Sharing, Unpublished, VolumeImage, displace_if_blocklisted,
    remember, unpublish_from,
};

pub struct PublishRequest {
    pub handle: String,
    /// `None` is a static volume, which an unpublish could not find again.
    pub volume: Option<VolumeRef>,
    pub node: String,
    pub mode: AccessMode,
    pub context: Context,
    pub secrets: Secrets,
}

/// Returns the publish context.
pub fn publish_volume(controller: &Controller, request: &PublishRequest) -> Result<Strings> {
    let PublishRequest { node, mode, context, secrets, .. } = request;
    let mut publication = Publication::default();
    let accounts = match (&request.volume, controller.settings.fencing) {
        (Some(volume), true) => {
            let (_, image) = resolve::require_or_adopt(&controller.backend, volume, context.image_name(), secrets)?;
            torn_copy::ensure_not_torn(&image)?;
            let accounts = AllowedAccounts::of(&image)?;
            publication = Publication { fencing: Fencing::Tracked, cluster: controller.own_cluster()?.clone() };
            note_node(&image, node, &publication.cluster, *mode)?;
            accounts
        }
        (None, true) => {
            publication.fencing = Fencing::Possible;
            look_if_possible(controller, request)?
        }
        (_, false) => look_if_possible(controller, request)?,
    };
    Ok(publication.as_publish_context().into_iter().chain(accounts.into_publish_context()).collect())
}

fn note_node(image: &VolumeImage, node: &str, cluster: &Orchestrator, mode: AccessMode) -> Result<()> {
    let sharing =
        if matches!(mode, AccessMode::Readers | AccessMode::Shared) { Sharing::Shared } else { Sharing::Alone };
    let attachments = attachments::update_publishing(image, |attachments| {
        ensure_awaited()?;
        for (other, theirs) in attachments.published.clone() {
            let is_this_node = other == node && !attachments.is_published_by_others(node, cluster);
            let can_share = sharing == Sharing::Shared && theirs == Sharing::Shared;
            if !is_this_node && !can_share {
                displace(image, attachments, &other, cluster)?;
            }
        }
        // The cluster must be added first, because the publishers of a name that is not published do not count.
        add_publisher(attachments, node, cluster);
        match attachments.published.insert(node.to_owned(), sharing) {
            None => remember(&mut attachments.history, node),
            Some(earlier) => ensure!(
                earlier == sharing,
                Conflict,
                "{image} is published to node {node} with another access mode; unpublish it first"
            ),
        }
        for client in attachments.clients.values_mut() {
            if client.node == node && !client.cluster.is_provably_not(cluster) {
                client.revoked = false;
            }
        }
        Ok(())
    })?;
    fencing::fence(image, &attachments, |_, client| client.revoked && (client.alone || sharing == Sharing::Alone))
}

fn displace(image: &VolumeImage, attachments: &mut Attachments, other: &str, cluster: &Orchestrator) -> Result<()> {
    if displace_if_blocklisted(image, attachments, other)? {
        return Ok(());
    }
    let mut holder = format!("node {other}");
    if let Some(foreign) = attachments.publishers_to(other).iter().find(|publisher| publisher.is_provably_not(cluster))
    {
        holder = format!("{holder} of {foreign}");
    }
    bail!(
        Precondition,
        "{image} is published to {holder}; unpublish it there first, \
         or use `rbd-csi release` if the orchestrator has forgotten that"
    )
}

fn add_publisher(attachments: &mut Attachments, node: &str, cluster: &Orchestrator) {
    let mut publishers = attachments.publishers_to(node).to_vec();
    if publishers.iter().any(|publisher| publisher.is_provably(cluster)) {
        return;
    }
    if attachments.published.contains_key(node) {
        // Nothing tells this call from a call of another cluster that has a node of the same name.
        attachments.note_return_to(node);
    }
    if !cluster.is_unknown() {
        publishers.push(cluster.clone());
    }
    if publishers.is_empty() {
        attachments.publishers.remove(node);
    } else {
        attachments.publishers.insert(node.to_owned(), publishers);
    }
}

/// Most PVs name no secret for this call, so it must also pass where Ceph cannot be asked. The staging asks again.
fn look_if_possible(controller: &Controller, request: &PublishRequest) -> Result<AllowedAccounts> {
    let (backend, PublishRequest { handle, volume, context, secrets, .. }) = (&controller.backend, request);
    let found = match volume {
        None => resolve::find_static(backend, handle, context, secrets).map(|found| found.map(|(_, image)| image)),
        Some(volume) => finishing::find_volume(backend, volume, context.image_name(), secrets),
    };
    match found {
        Ok(Some(image)) if !image.state().is_retired() => {
            image.ensure_not_deleted().and_then(|()| AllowedAccounts::of(&image))
        }
        Ok(_) => bail!(NotFound, "volume {handle} does not exist"),
        Err(error) => {
            tracing::debug!("publishing unseen: {error}");
            Ok(AllowedAccounts::default())
        }
    }
}

/// `None` stands for all nodes.
pub fn unpublish_volume(
    controller: &Controller,
    volume: &VolumeRef,
    node: Option<&str>,
    secrets: &Secrets,
) -> Result<()> {
    if !controller.settings.fencing {
        return Ok(());
    }
    match (finishing::find_managed_volume(&controller.backend, volume, secrets)?, volume) {
        (Some(image), _) => unpublish_from(&image, Unpublished { node, cluster: controller.own_cluster()? }),
        (None, VolumeRef::Own(id)) => {
            let session = finishing::connect(&controller.backend, id, secrets)?;
            // A deleted volume that is kept for its snapshots has been unpublished by its delete.
            if finishing::find_image_by_id(&session, id)?.is_some() {
                return Ok(());
            }
            finishing::confirm_volume_is_gone(&session, id).map(drop)
        }
        // What has not been adopted was not published here.
        (None, VolumeRef::CephCsi(_)) => Ok(()),
    }
}

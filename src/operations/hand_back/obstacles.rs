//! Checks whether a volume and its snapshots can be handed back to ceph-csi. It changes nothing.

use super::{Run, own_snapshots};
use crate::ceph::{Features, Mirroring};
use crate::error::{Result, bail, ensure};
use crate::finding::Finding;
use crate::kms::Encryption;
use crate::store::nodes::attachments;
use crate::store::snapshot::chain;
use crate::store::volume::{repair, torn_copy};
use crate::store::{Contents, ImageUser, PoolLocation, SnapshotInventory, State, VolumeImage, users_of};

pub fn check(run: &mut Run<'_>, image: &VolumeImage) -> Result<()> {
    let record = image.own_record()?;
    let opened = image.open_without_watch()?;
    ensure!(
        record.state().is_live() || record.state().is_retired(),
        Busy,
        "it is being created or deleted; run this again"
    );
    let users = users_of(image, &opened)?;
    ensure!(users.is_empty(), Precondition, "it is in use by {}; stop its pod", ImageUser::list(&users));
    if let Some(node) = attachments::read(image)?.published.keys().next() {
        bail!(Precondition, "it is published to node {node}; stop its pod, and wait until it is detached");
    }
    ensure!(
        opened.mirroring()? == Mirroring::Off && record.replication_owner.is_none(),
        Precondition,
        "it is replicated or in a volume group, and the other site knows only its ID; end that first"
    );
    ensure!(
        run.session.access.cluster.namespaces.last() == Some(image.pool.namespace()),
        Precondition,
        "ceph-csi ignores a radosNamespace at the top of a config entry; give this one an entry with rbd.radosNamespace"
    );
    torn_copy::ensure_not_torn(image)?;
    ensure!(record.contents != Contents::Formatting, Precondition, "its first format was cut short; stage it once");
    ensure!(repair::requested(image).is_none(), Precondition, "a repair is due; stage it once, or cancel that");

    ensure!(image.state() != State::Reverting, Precondition, "it is being reverted; finish that");
    ensure!(
        PoolLocation::of_pending_move(image).is_none(),
        Precondition,
        "it is being moved; finish that, or use `rbd-csi move --cancel`"
    );
    let snapshots = own_snapshots(image)?;
    ensure!(
        snapshots.iter().all(|snapshot| snapshot.purpose.is_known_to_orchestrator()),
        Precondition,
        "it has snapshots from before a revert, which ceph-csi would never remove; use `rbd-csi revert --forget`"
    );
    if let Some(group) = snapshots.iter().find_map(|snapshot| snapshot.group.as_ref()) {
        bail!(
            Precondition,
            "it is in the group snapshot {group}, which cannot go back; restore what you need, and delete that"
        );
    }
    if !snapshots.is_empty() {
        ensure!(
            image.header.features.contains(Features::LAYERING),
            Precondition,
            "it lacks the feature layering, which ceph-csi's snapshots need; restore what you need, and delete them"
        );
        chain::ensure_not_being_flattened(image)?;
    }
    let inventory = SnapshotInventory::read(image, &opened)?;
    let foreign = inventory.foreign_names();
    if let Some(encryption) = &record.encryption {
        check_keys(run, image, encryption, &foreign)?;
    }
    if !foreign.is_empty() {
        let warning = format!("ceph-csi will not free it while it has the snapshots {foreign:?}");
        run.outcome.findings.push(Finding::warning(image, warning));
    }
    if record.state().is_live() && !record.limits.is_empty() {
        run.outcome.findings.push(Finding::warning(image, "its limits will hold only with rbd-nbd"));
    }
    Ok(())
}

/// Fails if ceph-csi could not use the volume's keys. `foreign` names the image's snapshots that the driver did not
/// make.
fn check_keys(run: &mut Run<'_>, image: &VolumeImage, encryption: &Encryption, foreign: &[&str]) -> Result<()> {
    ensure!(
        foreign.is_empty() || encryption.retired.is_empty(),
        Precondition,
        "the snapshots {foreign:?} may need an earlier key, and ceph-csi keeps only one; remove them"
    );
    if let Some(id) = &encryption.kms
        && !encryption.skips_tenants
    {
        ensure!(
            !run.backend.kms.has_section_for(id, &encryption.tenant)?,
            Precondition,
            "its key is where `tenants` in the KMS entry {id:?} says, which ceph-csi ignores; clone it into a class with another entry"
        );
    }
    if encryption.header_bytes > 0 {
        let least = image.header.size.div_ceil(1 << 20);
        let warning =
            format!("ceph-csi counts its LUKS header, so a clone or a restore must ask for at least {least}Mi");
        run.outcome.findings.push(Finding::warning(image, warning));
    }
    Ok(())
}

/// Warns if a volume that needs no change may have been staged by this driver.
pub fn warn_if_staged(image: &VolumeImage, findings: &mut Vec<Finding>) -> Result<()> {
    let nodes = Vec::from_iter(attachments::read(image)?.nodes());
    if nodes.is_empty() {
        return Ok(());
    }
    let advice = format!(
        "if this driver has staged it on {}, stop its pod, since ceph-csi could not unstage it",
        nodes.join(", ")
    );
    findings.push(Finding::warning(image, advice));
    Ok(())
}

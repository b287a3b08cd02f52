//! Takes back a volume whose image has come to be where its ID does not lead: by `rbd migration`, by `rbd rename`, or
//! as a restored backup. It keeps its IDs and snapshots, so no object of the orchestrator's changes. Its keys in Vault
//! are copied, since the original may live on where this config does not reach.
//!
//! The record is given its home first. The rename, where one is needed, comes last and makes the image the volume.

use super::tries::Tries;
use super::{Importer, Luks, backup, keys};
use crate::ceph::{Features, MetadataChanges, Mirroring};
use crate::error::{Kind, Result, bail, ensure};
use crate::id::{ImageName, VolumeId};
use crate::operations::catalog::find_by_id;
use crate::resolve;
use crate::resolve::finishing;
use crate::store::locks::LockedName;
use crate::store::{Home, Record, VolumeImage, find_in_pool, inherited_snapshot_records, lifecycle};

pub enum Standing {
    /// It is a volume, or has no record of its own.
    AsItIs,
    /// The record is that of a volume that is elsewhere.
    Copy,
    Displaced(Box<Record>),
}

pub(super) fn standing(importer: &Importer<'_>, image: &VolumeImage) -> Result<Standing> {
    let request = importer.request;
    ensure!(
        !image.header.features.contains(Features::MIGRATING),
        Precondition,
        "{image} is under `rbd migration`; commit that first"
    );
    let is_in_place = image.record.is_some() && image.is_where_its_id_leads();
    let record = match &image.record {
        Some(_) if is_in_place && image.is_original() == Some(true) => None,
        Some(_) if image.peek()?.mirroring()? != Mirroring::Off => None,
        Some(record) => Some(record.clone()),
        None => image.foreign_record()?.filter(|record| request.id.as_ref() == Some(&record.id)),
    };
    let Some(record) = record.filter(|record| record.state().is_live()) else { return Ok(Standing::AsItIs) };
    if is_in_place && !finishing::is_copy(&importer.session, image)? {
        // A restored backup whose original is gone is made the original, so that lookups need not search for another.
        let is_restored = image.is_original() == Some(false) && matches!(request.luks, Luks::Unstated);
        return Ok(if is_restored { Standing::Displaced(Box::new(record)) } else { Standing::AsItIs });
    }
    let otherwise = if image.record.is_some() { Standing::Copy } else { Standing::AsItIs };
    if !matches!(request.luks, Luks::Unstated) || !can_be_found(importer, &record.id)? {
        return Ok(otherwise);
    }
    match find_by_id(importer.backend, &record.reference(), &importer.session.secrets).map(|volume| volume.image) {
        Err(absent) if absent.kind() == Kind::NotFound => {
            ensure_no_renamed_original(importer, image, &record.id)?;
            Ok(Standing::Displaced(Box::new(record)))
        }
        Err(error) => Err(error.about("cannot tell whether it is a copy")),
        Ok(found) if found.image_id == image.image_id && found.pool.is_same_as(&image.pool)? => Ok(Standing::AsItIs),
        Ok(found) if request.id.is_some() => bail!(Conflict, "the ID {} is that of {found}", record.id),
        Ok(_) => Ok(otherwise),
    }
}

/// No lookup finds an original that has been renamed by hand, so this reads every image of the cluster.
pub(super) fn ensure_no_renamed_original(importer: &Importer<'_>, image: &VolumeImage, id: &VolumeId) -> Result<()> {
    for pool in importer.session.all_pools()? {
        let renamed = find_in_pool(&pool, |other| {
            let is_imported_image = other.image_id == image.image_id && pool.is_same_as(&image.pool)?;
            Ok(!is_imported_image && resolve::is_renamed_original(other, id)?)
        })?;
        if let Some(renamed) = renamed {
            bail!(
                Conflict,
                "{image} is a copy, and its original still exists as {renamed}; import the original instead, or remove it"
            );
        }
    }
    Ok(())
}

/// Whether a call with this ID would come to look in the import's cluster.
pub(super) fn can_be_found(importer: &Importer<'_>, id: &VolumeId) -> Result<bool> {
    let cluster = &importer.session.cluster;
    Ok(cluster.answers_to(&id.cluster) || importer.backend.config.mapped_clusters(&id.cluster)?.contains(cluster.id()))
}

/// A dry run has no lock.
pub(super) fn take_back(
    importer: &mut Importer<'_>,
    lock: Option<&LockedName>,
    mut image: VolumeImage,
    mut record: Record,
) -> Result<VolumeImage> {
    importer.ensure_same_settings(&image, &record)?;
    let (plan, name) = (keys::plan_anew(importer, &image, &record)?, ImageName::new(&record.image)?);
    let own_name = lock.filter(|_| name != image.name).map(|_| LockedName::take(&image.pool, &name)).transpose()?;
    let is_free = name == image.name || image.pool.image_id(&name)?.is_none();
    ensure!(is_free, Conflict, "that ID needs the name {name}, which another image of pool {} has", image.pool);
    record.home = home_for(&image, &record);
    backup::settle_snapshots(importer, &image, &record.id)?;
    let Some(lock) = lock else { return Ok(VolumeImage { name, record: Some(record), ..image }) };

    let mut changes = MetadataChanges::new();
    if let Some(plan) = plan {
        changes = plan.store(&image, lock)?;
        for mut snapshot in inherited_snapshot_records(&image, &record.id, &record.id)? {
            snapshot.encryption = Some(keys::for_snapshot(&plan.encryption, None));
            changes.extend(snapshot.as_change()?);
        }
        record.encryption = Some(plan.encryption);
    }
    if let Some(home) = &record.home {
        home.mark_departure_from_all(&resolve::issuing_pools(&importer.session, &record.id)?)?;
    }
    lifecycle::import_as_original(&mut image, record, changes)?;
    Tries::read(&image)?.remove_keys(importer.backend, &importer.session, &image)?;
    if let Some(own_name) = own_name {
        own_name.clear_stale_name(&name)?;
        lock.rename_image_to(&own_name)?;
        importer.notes.push(format!("it is called {name} again, as its ID says"));
        image.name = name;
    }
    Ok(image)
}

/// `None` if the record's ID leads to the image's pool by itself.
pub(super) fn home_for(image: &VolumeImage, record: &Record) -> Option<Home> {
    let mut record = record.clone();
    record.home = None;
    let as_issued = VolumeImage { record: Some(record), ..image.clone() };
    (!as_issued.is_where_its_id_leads()).then(|| Home::of(&image.pool))
}

//! Gives the snapshots that have come with a backup IDs under the imported volume's.

use super::{Importer, keys};
use crate::ceph::MetadataChanges;
use crate::error::{Kind, Result};
use crate::operations::catalog::find_by_id;
use crate::params::Strings;
use crate::store::{self, Phase, Record, VolumeImage, inherited_snapshot_records};

/// To be written together with the image's new `record`.
pub(super) fn snapshot_records(
    importer: &mut Importer<'_>,
    image: &VolumeImage,
    record: &Record,
) -> Result<MetadataChanges> {
    let mut changes = MetadataChanges::new();
    let Some(source) = image.foreign_record()? else { return Ok(changes) };
    let (present, mut snapshots) =
        (image.peek()?.snapshots()?, inherited_snapshot_records(image, &source.id, &record.id)?);
    snapshots.retain(|snapshot| present.iter().any(|rbd| snapshot.describes(rbd)));

    // The names of the orchestrator's objects are the source's for as long as that exists.
    let keeps_names = !snapshots.is_empty() && is_gone(importer, &source);
    let mut flags = Vec::new();
    for mut snapshot in snapshots {
        if !snapshot.undo {
            flags.push(format!("--id {}", snapshot.id));
            if !keeps_names {
                (snapshot.owner, snapshot.request_name) =
                    (Strings::new(), format!("{}-{}", image.name, snapshot.id.key));
            }
        }
        snapshot.encryption =
            record.encryption.as_ref().map(|own| keys::for_snapshot(own, snapshot.encryption.as_ref()));
        changes.extend(snapshot.as_change()?);
    }
    if !flags.is_empty() {
        let command = format!("rbd-csi recover {}", flags.join(" "));
        importer.notes.push(format!("its snapshots have come along, and keep their space until they are deleted; `{command}` prints their objects"));
    }
    Ok(changes)
}

/// A backup of one snapshot carries the records of all snapshots that the volume had, but not their data. Once the
/// image has its old ID again, those records would name snapshots that do not exist.
pub(super) fn forget_missing_snapshots(image: &VolumeImage) -> Result<()> {
    // The records are read first, because a record becomes live only after its snapshot has been taken.
    let records = store::snapshot_records(image, "")?;
    let present = image.peek()?.snapshots()?;
    for record in records {
        if record.state == Phase::Live && !present.iter().any(|snapshot| record.describes(snapshot)) {
            record.erase(image)?;
        }
    }
    Ok(())
}

/// As far as this config can tell.
fn is_gone(Importer { backend, session, .. }: &Importer<'_>, source: &Record) -> bool {
    backend.config.cluster(&source.id.cluster).is_err()
        || find_by_id(backend, &source.reference(), &session.secrets).is_err_and(|error| error.kind() == Kind::NotFound)
}

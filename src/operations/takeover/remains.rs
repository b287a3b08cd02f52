//! What ceph-csi keeps beside an image, or has left of it: a clone's temporary parent, and entries in
//! the trash. An admin's image can have either name, so a name alone proves nothing.

use crate::ceph::{ImageId, SnapshotKind, TrashEntry};
use crate::cephcsi::journal::Kind;
use crate::error::Result;
use crate::id::Generation;
use crate::operations::Controller;
use crate::resolve::Located;
use crate::store::volume::temporary_parent;
use crate::store::{Entry, VolumeImage};

/// How long ceph-csi may take from a temporary parent to its clone, with retries.
const CLONING_SECONDS: i64 = 3600;

/// Only what is provably ceph-csi's.
#[derive(Default)]
pub struct Remains {
    pub temporary_parent: Option<VolumeImage>,
    /// What ceph-csi has trashed, and may not have asked the mgr to purge. The image comes first.
    pub trashed: Vec<VolumeImage>,
}

impl Remains {
    /// `image` is the located image, unless that is gone or in the trash.
    pub fn find(controller: &Controller, located: &Located, kind: Kind, current: Option<&VolumeImage>) -> Result<Self> {
        let (pool, temp_name) = (&located.pool, located.temp_name()?);
        let mut trash = Vec::new();
        for entry in controller.trash_index.entries(located, current)? {
            trash.extend(VolumeImage::read(pool, &entry.name, entry.id.clone())?.map(|image| (entry, image)));
        }
        let in_trash = trash.iter().find(|(entry, _)| is_noted(located, &entry.id) == Some(true));
        let current = current.or(in_trash.map(|(_, image)| image));

        let mut remains = Self::default();
        let mut parent_trashed_at = None;
        if kind == Kind::Volume {
            if let Some(temp) = Entry::read(pool, &temp_name)?.into_image() {
                if is_temporary_parent(located, &temp, current)? {
                    remains.temporary_parent = Some(temp);
                } else {
                    tracing::warn!("{temp} stays, since nothing proves that ceph-csi made it");
                }
            }
            for (entry, temp) in trash.iter().filter(|(entry, _)| entry.name == temp_name) {
                if is_ready_for_purge(entry, temp)? && is_temporary_parent(located, temp, current)? {
                    parent_trashed_at = Some(entry.deleted_at);
                    remains.trashed.push(temp.clone());
                }
            }
        }
        if let Some((entry, image)) = in_trash.filter(|(_, image)| image.record.is_none() || image.state().is_live()) {
            // `rbd trash mv` looks just like ceph-csi's delete, but for the step before it: the
            // removal of a snapshot's RBD snapshot, or of a clone's temporary parent.
            let follows_parent = parent_trashed_at.is_some_and(|time| time <= entry.deleted_at)
                && remains.trashed.iter().all(|temp| temp.record.is_none());
            if (kind == Kind::Snapshot || follows_parent) && is_ready_for_purge(entry, image)? {
                remains.trashed.insert(0, image.clone());
            } else {
                tracing::warn!("{image} stays in the trash as {}, since an admin may have put it there", entry.id);
            }
        }
        Ok(remains)
    }

    /// The proof may go with the clone, and a retry needs it afterwards.
    pub fn keep_proof(&self, located: &Located) -> Result<()> {
        for temp in self.temporary_parent.iter().chain(&self.trashed).filter(|image| image.name != located.name) {
            temporary_parent::mark(temp)?;
        }
        Ok(())
    }
}

/// Whether this is the image that ceph-csi made. `None` if its journal does not say.
fn is_noted(located: &Located, id: &ImageId) -> Option<bool> {
    Some(located.journal.as_ref()?.image_id()? == *id)
}

/// ceph-csi removes an image's snapshot first, and asks for no deferment.
fn is_ready_for_purge(entry: &TrashEntry, image: &VolumeImage) -> Result<bool> {
    if entry.kept_until > entry.deleted_at {
        return Ok(false);
    }
    Ok(!image.pool.has_snapshots(&image.image_id)?
        || image.peek()?.snapshots()?.iter().all(|snapshot| snapshot.kind != SnapshotKind::User))
}

fn is_temporary_parent(located: &Located, temp: &VolumeImage, clone: Option<&VolumeImage>) -> Result<bool> {
    if let Some(record) = &temp.record {
        // An earlier try has begun to discard it.
        return Ok(record.state().is_retired() && record.id.token.generation == Generation::derive(&temp.name));
    }
    if temporary_parent::has_marker(temp)? {
        return Ok(true);
    }
    temp.pool.drop_dangling_parent(&temp.image_id)?;
    let opened = temp.peek()?;
    // Later releases keep the snapshot that the clone was made from.
    if opened.snapshots()?.iter().any(|snapshot| snapshot.name == located.name.as_str()) {
        return Ok(true);
    }
    // An image that an admin has put in the volume's place may be a clone of anything.
    let Some(clone) = clone.filter(|clone| is_noted(located, &clone.image_id) != Some(false)) else { return Ok(false) };
    let clone = clone.peek()?;
    if let Some((parent, is_deleted)) = clone.parent_link()? {
        return Ok(parent.id == temp.image_id && is_deleted);
    }
    // The clone has been flattened. No copy of it can be older than itself.
    let head_start = clone.creation_time()?.saturating_sub(opened.creation_time()?);
    Ok(opened.parent_link()?.is_some_and(|(parent, is_deleted)| is_deleted && parent.name.original() != located.name)
        && (0..=CLONING_SECONDS).contains(&head_start))
}

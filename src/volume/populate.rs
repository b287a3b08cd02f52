//! Gives a new volume the data of a snapshot or of another volume.
//!
//! A clone gets its record last, like an empty image. A copy gets one first, in the state
//! `copying`, which notes how far it has come so that a retry goes on from there.

use std::fmt::Display;

use super::chain::Purpose;
use super::create::Creation;
use super::keys::{NewKeys, store_keys};
use super::record::{ContentSource, Contents, Record, State};
use super::stored::Stored;
use crate::ceph::{Features, Image, Layout, MetadataChanges, NameLock, RbdSnapshot, SnapshotKind, windows};
use crate::error::{Error, Result, bail, ensure, error};
use crate::id::{ClusterId, SnapshotId, VolumeId, digest, hex};
use crate::progress::step;
use crate::snapshot::{Found, remove_snapshots};

/// Starts the name of the snapshot that a volume is cloned through.
pub const TEMPORARY_SNAPSHOT_PREFIX: &str = "rbd-csi-cloning-";

/// Metadata that a clone inherits, and that is about its parent alone.
const NOT_INHERITED: [&str; 4] =
    ["csi.storage.k8s.io/volumesnapshot", "rbd-csi/", "conf_rbd_qos_", "rbd.csi.ceph.com/"];

const COPY_CHUNK_BYTES: u64 = 4 << 20;

impl Creation<'_> {
    pub(super) fn restore(&self, id: &SnapshotId, layout: &Layout, record: Record) -> Result<Stored> {
        self.check_cluster(&id.volume.cluster)?;
        let mut source = self.session.existing_snapshot(id)?;
        let encryption = source.encryption();
        let size = self.size_of_copy(source.rbd.size, encryption.as_ref())?;
        let keys = self.plan_keys(&record, encryption.as_ref())?;
        let record = Record { contents: source.record.contents, ..record };
        if source.rbd.can_be_cloned() && source.holder.header.features.contains(Features::LAYERING) {
            let too_deep = self.prepare_parent(&mut source.holder, &source.image)?;
            let mut clone = self.clone_snapshot(&source.holder, &source.rbd, layout)?;
            let record = store_keys(&mut clone, record, keys)?;
            return self.finish_clone(clone, &source.holder, too_deep, size, record).map_err(Error::unsettled);
        }
        let mut copy = self.create_empty(size, layout)?;
        let record = store_keys(&mut copy, record, keys)?;
        copy.commit(Record { state: State::Copying, ..record }).map_err(Error::unsettled)?;
        self.copy(copy, source)
    }

    pub(super) fn clone_volume(&self, id: &VolumeId, layout: &Layout, record: Record) -> Result<Stored> {
        self.check_cluster(&id.cluster)?;
        let mut source = self.session.live_volume(id)?;
        source.own_record()?;
        ensure!(
            source.header.features.contains(Features::LAYERING),
            Invalid,
            "{source} lacks the feature layering, so it cannot be cloned; restore a snapshot of it"
        );
        self.size_of_copy(source.header.size, source.encryption())?;
        let image = source.peek()?;
        let too_deep = self.prepare_parent(&mut source, &image)?;
        drop(image);

        let name = format!("{TEMPORARY_SNAPSHOT_PREFIX}{}", hex(&digest::<16>(&[self.name.as_str().as_bytes()])));
        let (source, snapshot, keys) = self.temporary_snapshot(id, &name, &record)?;
        let size = self.size_of_copy(snapshot.size, source.encryption());
        let cloned = size.and_then(|size| Ok((self.clone_snapshot(&source, &snapshot, layout)?, size)));
        remove_snapshots(&source, |snapshot| snapshot.name == name).map_err(Error::unsettled)?;
        let (mut clone, size) = cloned?;
        let record = store_keys(&mut clone, record, keys)?;
        let contents = source.contents().unwrap_or(Contents::Used);
        self.finish_clone(clone, &source, too_deep, size, Record { contents, ..record }).map_err(Error::unsettled)
    }

    fn check_cluster(&self, of_source: &ClusterId) -> Result<()> {
        ensure!(
            *of_source == self.request.class.cluster,
            Invalid,
            "the content source is in clusterID \"{of_source}\"; use a class with that clusterID"
        );
        Ok(())
    }

    /// Says whether the clone will be deep enough to need flattening.
    fn prepare_parent(&self, parent: &mut Stored, image: &Image) -> Result<bool> {
        // The clone inherits the parent's record, which must not pass for its own.
        if parent.name.original() == *self.name {
            parent.finish_rename()?;
        }
        ensure!(
            parent.name != *self.name,
            Conflict,
            "the source has the name {:?} itself; use another",
            self.request.name
        );
        self.volumes.limit_depth(self.session, parent, image)
    }

    /// Returns the source as it is after the snapshot, when it has been used at least as much.
    fn temporary_snapshot(
        &self,
        id: &VolumeId,
        name: &str,
        record: &Record,
    ) -> Result<(Stored, RbdSnapshot, Option<NewKeys>)> {
        let (lock, source) =
            self.session.locked_holder(id)?.ok_or_else(|| error!(NotFound, "volume {id} does not exist"))?;
        source.ensure_not_deleted()?;
        // One from a killed try is from before this request.
        remove_snapshots(&source, |snapshot| snapshot.name == name)?;
        self.volumes.make_room(self.session, &source, Purpose::Clone)?;
        let cut = || {
            step(format_args!("snapshotting {source}"));
            let image = Image::open(&source.pool, &source.image_id)?;
            lock.confirm()?;
            image.create_snapshot(name)?;
            let snapshot = image
                .snapshots()?
                .into_iter()
                .find(|snapshot| snapshot.kind == SnapshotKind::User && snapshot.name == name);
            source.reread()?.zip(snapshot).ok_or_else(|| error!(Busy, "{source} changed while it was being cloned"))
        };
        NameLock::hold_during(std::slice::from_ref(&lock), || {
            // The lock also keeps the source's keys as they are.
            let keys = self.plan_keys(record, source.encryption())?;
            cut().map(|(source, snapshot)| (source, snapshot, keys)).map_err(Error::unsettled)
        })
    }

    fn clone_snapshot(&self, parent: &Stored, snapshot: &RbdSnapshot, layout: &Layout) -> Result<Stored> {
        self.create_image(|| self.lock.pool().clone_image(self.name, (&parent.pool, &parent.name), snapshot, layout))
    }

    fn finish_clone(
        &self,
        mut clone: Stored,
        parent: &Stored,
        too_deep: bool,
        size: u64,
        record: Record,
    ) -> Result<Stored> {
        parent.ensure_not_being_flattened()?;
        if size > clone.header.size {
            step(format_args!("growing {clone}"));
            Image::open(&clone.pool, &clone.image_id)?.grow(size)?;
            clone.header.size = size;
        }
        let keys = clone.pool.metadata_under(&clone.image_id, "")?.into_keys();
        let inherited = keys.filter(|key| NOT_INHERITED.iter().any(|prefix| key.starts_with(prefix)));
        let clone = self.finish(clone, record, inherited.map(|key| (key, None)).collect())?;
        // If this is never reached, the hard limit catches up with the chain.
        if too_deep {
            self.volumes.background.flatten(self.session, &clone)?;
        }
        Ok(clone)
    }

    pub(super) fn resume_copy(&self, copy: Stored) -> Result<Stored> {
        let Some(ContentSource::Snapshot(reference)) = &self.request.source else {
            bail!(Internal, "{copy} is a copy of no snapshot")
        };
        let id = self.volumes.backend.snapshot_id(reference, &self.request.secrets);
        match id.and_then(|id| id.map_or(Ok(None), |id| self.session.snapshot(&id))).map_err(Error::unsettled)? {
            Some(source) => self.copy(copy, source),
            None => self.abandon(copy, reference),
        }
    }

    fn copy(&self, mut copy: Stored, mut source: Found) -> Result<Stored> {
        let copied = self.copy_data(&mut copy, &mut source);
        // Reads from a snapshot that has been removed do not fail. They give other data.
        if self.session.snapshot(&source.record.id).map_err(Error::unsettled)?.is_none() {
            return self.abandon(copy, &source.record.id);
        }
        copied.map_err(Error::unsettled)?;
        let record = Record { state: State::Live, copied: None, ..copy.own_record()?.clone() };
        self.finish(copy, record, MetadataChanges::new())
    }

    fn copy_data(&self, copy: &mut Stored, source: &mut Found) -> Result<()> {
        source.image.select(&source.rbd)?;
        let target = Image::open(&copy.pool, &copy.image_id)?;
        let (start, size) = (copy.own_record()?.copied.unwrap_or(0), source.rbd.size);
        let mut buffer = Vec::new();
        for window in windows(start..size) {
            step(format_args!("copying the snapshot to {copy}, at {} of {} MiB,", window.start >> 20, size >> 20));
            let extents = source.image.allocated(window.clone())?;
            for extent in &extents {
                for offset in extent.clone().step_by(COPY_CHUNK_BYTES as usize) {
                    buffer.resize(COPY_CHUNK_BYTES.min(extent.end - offset) as usize, 0);
                    source.image.read(offset, &mut buffer)?;
                    // Whoever took over a lost lock may have handed the volume out by now.
                    self.lock.confirm()?;
                    target.write(offset, &buffer)?;
                }
            }
            source.ensure_not_flattened()?;
            if !extents.is_empty() {
                target.flush()?;
                copy.commit(Record { copied: Some(window.end), ..copy.own_record()?.clone() })?;
            }
        }
        Ok(())
    }

    fn abandon(&self, mut copy: Stored, source: impl Display) -> Result<Stored> {
        copy.set_state(State::Discarded)
            .and_then(|()| self.volumes.dispose(self.session, self.lock, &mut copy))
            .map_err(Error::unsettled)?;
        bail!(NotFound, "snapshot {source} was deleted before its copy was complete")
    }
}

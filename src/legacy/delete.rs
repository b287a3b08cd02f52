//! Deletes what ceph-csi made: the image, then its temporary parent, then the journal, which
//! leads a retry to the rest.

use std::slice;

use super::encryption::encryption_of;
use super::handle::Handle;
use super::journal::{self, Kind};
use super::locate::Located;
use crate::ceph::{NameLock, SnapshotKind};
use crate::config::Secrets;
use crate::error::{Error, Result, ensure};
use crate::id::ImageName;
use crate::snapshot::remove_snapshots;
use crate::volume::record::Record;
use crate::volume::{Entry, State, Stored, Volumes, clear_headless, ensure_unused};

impl Volumes {
    pub fn delete_legacy_volume(&self, handle: &Handle, secrets: &Secrets) -> Result<()> {
        let Some(located) = self.backend.locate(handle, Kind::Volume, None, secrets)? else { return Ok(()) };
        match located.read()? {
            Some(stored) if stored.is_left_to_primary(&stored.peek()?)? => return self.forget(&located),
            Some(stored) => {
                let stored = self.backend.adopt_volume(&located, stored, handle)?;
                self.delete(&self.backend.usable_id(&located, &stored, secrets)?, secrets)?;
            }
            None => self.discard(&located, &located.name)?,
        }
        self.discard(&located, &located.temp_name()?).and_then(|()| self.forget(&located)).map_err(Error::unsettled)
    }

    pub fn delete_legacy_snapshot(&self, handle: &Handle, secrets: &Secrets) -> Result<()> {
        let Some(located) = self.backend.locate(handle, Kind::Snapshot, None, secrets)? else { return Ok(()) };
        self.discard(&located, &located.name)?;
        self.forget(&located).map_err(Error::unsettled)
    }

    fn forget(&self, located: &Located) -> Result<()> {
        located.journal.as_ref().map_or(Ok(()), |entry| entry.remove(&located.session, &self.backend.instance))
    }

    /// Disposes of an image that is no volume, from whatever state ceph-csi has left it in. Its
    /// only snapshot, if it has one, is named after the located image.
    pub(super) fn discard(&self, located: &Located, name: &ImageName) -> Result<()> {
        let lock = NameLock::take(&located.pool, name.as_str())?;
        NameLock::hold_during(slice::from_ref(&lock), || {
            let mut stored = match Entry::read(&located.pool, name)? {
                Entry::Absent => return self.purge_trashed(located, name),
                Entry::Headless => return clear_headless(&lock, name),
                Entry::Image(stored) => *stored,
            };

            stored.pool.drop_dangling_parent(&stored.image_id)?;
            let image = stored.peek()?;
            stored.ensure_not_secondary(&image)?;
            let mut foreign = image.snapshots()?;
            foreign.retain(|snapshot| snapshot.kind == SnapshotKind::User && snapshot.name != located.name.as_str());
            let foreign: Vec<_> = foreign.iter().map(|snapshot| &snapshot.name).collect();
            ensure!(
                foreign.is_empty(),
                Precondition,
                "{stored} has the snapshots {foreign:?}, which ceph-csi did not make; remove them first"
            );
            ensure_unused(&stored, &image)?;
            drop(image);
            self.mark_discarded(located, &mut stored)?;
            remove_snapshots(&stored, |snapshot| {
                snapshot.kind == SnapshotKind::User && snapshot.name == located.name.as_str()
            })
            .map_err(Error::unsettled)?;
            self.dispose(&located.session, &lock, &mut stored)
        })
    }

    /// ceph-csi may have been stopped between the trash and the mgr's queue.
    fn purge_trashed(&self, located: &Located, name: &ImageName) -> Result<()> {
        for entry in located.pool.trash()?.into_iter().filter(|entry| entry.name == *name) {
            if let Some(mut stored) = Stored::read(&located.pool, name, entry.id)? {
                match &stored.record {
                    None => self.mark_discarded(located, &mut stored)?,
                    // A node had adopted it while the controller was still ceph-csi.
                    Some(record) if record.state == State::Live && record.handle.is_some() => {
                        stored.set_state(State::Discarded)?
                    }
                    Some(_) => {}
                }
            }
            self.purge(&located.session, &located.pool);
        }
        Ok(())
    }

    fn mark_discarded(&self, located: &Located, stored: &mut Stored) -> Result<()> {
        match stored.state() {
            None => {
                // A temporary parent has no key of its own.
                let entry = located.journal.as_ref().filter(|_| stored.name == located.name);
                let key_name = |entry: &journal::Entry| {
                    Handle::new(located.session.cluster.id(), located.pool.number(), &entry.uuid).to_string()
                };
                let encryption =
                    entry.map(|entry| encryption_of(stored, Some(entry), &key_name(entry))).transpose()?.flatten();
                stored.commit(Record {
                    state: State::Discarded,
                    encryption,
                    ..self.backend.record_for(located, &stored.name)?
                })
            }
            Some(state) => {
                ensure!(
                    state == State::Discarded,
                    Precondition,
                    "{stored} is the volume {}",
                    stored.own_record()?.reference()
                );
                Ok(())
            }
        }
    }
}

//! Brings back a deleted volume that has been retained. Under the name's lock, in this order:
//!
//! 1. Take the image out of the trash.
//! 2. If it is a tombstone, write its own name into its record, and then rename it.
//! 3. Make the record live.
//!
//! Until the last step it stays deleted, so a try that is cut short can be repeated.

use std::slice;

use super::Stored;
use super::record::{Record, State};
use crate::ceph::NameLock;
use crate::error::{Result, ensure, error};
use crate::progress::step;

impl Stored {
    pub(super) fn revive(&mut self) -> Result<()> {
        self.commit(Record { state: State::Live, retained_until: None, ..self.own_record()?.clone() })
    }

    /// It may have been read from the trash.
    pub fn undelete(&self) -> Result<Self> {
        let (pool, name) = (&self.pool, self.name.original());
        let lock = NameLock::take(pool, name.as_str())?;
        NameLock::hold_during(slice::from_ref(&lock), || {
            let found = Self::read(pool, &self.name, self.image_id.clone())?;
            let mut stored = found.ok_or_else(|| error!(NotFound, "{self} has just been purged"))?;
            let Some(record) = stored.record.clone().filter(|record| record.state != State::Live) else {
                return Ok(stored);
            };
            ensure!(
                record.retained_until.is_some(),
                Precondition,
                "{stored} was deleted with no retention, and cannot be brought back"
            );
            ensure!(
                pool.image_id(&name)?.is_none_or(|id| id == stored.image_id),
                Conflict,
                "a newer volume has the name {:?}; delete that first",
                record.request_name
            );
            if pool.has_trash_entry(&stored.image_id)? {
                step(format_args!("taking {stored} out of the trash"));
                lock.confirm()?;
                pool.restore_from_trash(&stored.image_id, &stored.name)?;
            }
            stored.ensure_not_secondary(&stored.peek()?)?;
            if stored.name != name {
                step(format_args!("giving {stored} its name back"));
                stored.commit(Record { image: name.to_string(), ..record })?;
                lock.confirm()?;
                pool.clear_stale_name(&name)?;
                pool.rename_image(&stored.name, &name)?;
                stored.name = name.clone();
            }
            pool.clear_stale_name(&stored.tombstone_name()?)?;
            stored.revive().map(|()| stored)
        })
    }
}

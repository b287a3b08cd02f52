//! Reads all images of a cluster's pools.

use rustix::io::Errno;

use super::{Session, Stored};
use crate::ceph::Pool;
use crate::error::{Kind, Result};
use crate::id::ImageName;
use crate::progress::step;

/// How many headers are asked for at once.
const BATCH: usize = 64;

impl Session {
    /// By number, as of now.
    pub fn all_pools(&self) -> Result<Vec<Pool>> {
        self.cluster.refresh_pools()?;
        let mut pools = Vec::new();
        for name in self.cluster.pool_names()? {
            pools.extend(Pool::by_name(&self.cluster, &name, &self.access.cluster.namespace)?);
        }
        pools.sort_by_key(Pool::number);
        Ok(pools)
    }

    /// Gives `visit` the images by name, from about `start` on, for as long as it asks for more.
    /// One that is damaged is left out, with a warning.
    pub fn scan(&self, pool: &Pool, start: &str, mut visit: impl FnMut(&Stored) -> Result<bool>) -> Result<()> {
        step(format_args!("listing pool {pool}"));
        // The directory is read after a name, and the image at `start` may have more to give.
        let mut after = start.char_indices().last().map_or("", |(index, _)| &start[..index]).to_owned();
        loop {
            let images = match pool.images_after(&after) {
                // Not a pool that this user keeps volumes in.
                Err(cause) if matches!(cause.errno, Errno::PERM | Errno::ACCESS | Errno::OPNOTSUPP) => return Ok(()),
                images => images?,
            };
            let Some((last, _)) = images.last() else { return Ok(()) };
            after.clone_from(last);
            let images: Vec<_> =
                images.into_iter().filter_map(|(name, id)| Some((ImageName::new(&name).ok()?, id))).collect();
            for stored in images.chunks(BATCH).flat_map(|batch| Stored::read_listed(pool, batch)) {
                match stored.and_then(|stored| stored.as_ref().map_or(Ok(true), &mut visit)) {
                    Ok(true) => {}
                    Ok(false) => return Ok(()),
                    Err(error) if error.kind == Kind::Precondition => tracing::warn!("left out: {error}"),
                    Err(error) => return Err(error),
                }
            }
        }
    }
}

//! Finds a static or in-tree volume, which goes by the names of its cluster, pool and image.
//!
//! Other images may have the same names: in a cluster that `cluster-mapping.json` maps this one to,
//! and in the config entry's second namespace.

use super::locate::Located;
use crate::ceph::Mirroring;
use crate::config::Secrets;
use crate::error::{Kind, Result, bail, ensure};
use crate::id::{ClusterId, ImageName, PoolName};
use crate::params::Context;
use crate::session::{Backend, Session};
use crate::store::VolumeImage;

pub struct Wanted<'a> {
    pub pool: &'a PoolName,
    pub name: &'a ImageName,
    /// A static volume's attributes, which may name its namespace.
    pub context: Option<&'a Context>,
}

/// The named cluster wins while it has the image, unless that is a mirror's secondary copy.
pub fn locate_by_name(
    backend: &Backend,
    cluster: &ClusterId,
    wanted: &Wanted<'_>,
    secrets: &Secrets,
) -> Result<Option<Located>> {
    let look = |cluster| wanted.find(&backend.connect(cluster, secrets)?);
    let peers = backend.config.mapped_clusters(cluster)?;
    if peers.is_empty() {
        return Ok(look(cluster)?.map(|(located, _)| located));
    }
    let look = |cluster| look(cluster)?.map(|(located, image)| Ok((located, image.peek()?.mirroring()?))).transpose();
    let mut outcome: Result<_> = if backend.config.cluster_ids().contains(cluster) { look(cluster) } else { Ok(None) };
    if !matches!(outcome, Ok(Some((_, mirroring))) if mirroring != Mirroring::Secondary) {
        // Then only a mirrored image can be the same one.
        let may_be_in_named = !matches!(outcome, Ok(None));
        for peer in &peers {
            match look(peer) {
                Ok(Some((_, Mirroring::Off))) if may_be_in_named => {}
                Ok(Some((located, _))) => return Ok(Some(Located { unanswered: outcome.err(), ..located })),
                Ok(None) => {}
                Err(error) => outcome = outcome.and(Err(error)),
            }
        }
    }
    Ok(outcome?.map(|(located, _)| located))
}

impl Wanted<'_> {
    fn find(&self, session: &Session) -> Result<Option<(Located, VolumeImage)>> {
        let check = |session: &Session| {
            self.context.map_or(Ok(()), |context| context.check_namespace(&session.access.cluster.namespace))
        };
        let sessions: Vec<_> = session.in_each_namespace().filter(|session| check(session).is_ok()).collect();
        if sessions.is_empty() {
            check(session)?;
        }
        let (mut found, mut refusal) = (Vec::new(), None);
        for session in &sessions {
            match self.find_in_namespace(session) {
                // A user may be confined to one of the two.
                Err(error) if error.kind() == Kind::Denied => refusal = Some(error),
                outcome => found.extend(outcome?),
            }
        }
        if let [(_, one), (_, other)] = &found[..] {
            bail!(
                Precondition,
                "both {one} and {other} exist, and a top-level radosNamespace may mean either; in the config entry \
                 \"{}\", move it into \"rbd\" for the first, or remove it for the second",
                session.cluster.id()
            );
        }
        refusal.filter(|_| found.is_empty()).map_or_else(|| Ok(found.pop()), Err)
    }

    fn find_in_namespace(&self, session: &Session) -> Result<Option<(Located, VolumeImage)>> {
        let Some(pool) = session.pool(self.pool)? else { return Ok(None) };
        let located = Located::new(session, pool, self.name.clone());
        let Some(image) = located.read()? else {
            let Located { pool, name, .. } = &located;
            ensure!(
                !pool.has_format_1_image(name)?,
                Precondition,
                "image {pool}/{name} has the old format 1; convert it with `rbd migration`"
            );
            return Ok(None);
        };
        Ok(Some((located, image)))
    }
}

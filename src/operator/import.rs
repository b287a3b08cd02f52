//! `import`: gives an existing image a record, and so an ID. Its data is not touched.

use super::catalogue::Summary;
use crate::ceph::NameLock;
use crate::config::Secrets;
use crate::error::{Result, bail, ensure, error};
use crate::id::{ClusterId, Generation, ImageName, ImageRef, PoolName, VolumeId};
use crate::legacy;
use crate::volume::record::Record;
use crate::volume::{Access, AccessMode, Backend, Contents, OWNER_KEYS, State, Strings, id_for_existing};

pub struct Import {
    pub cluster: ClusterId,
    pub pool: PoolName,
    pub image: ImageName,
    /// The ID that it had before it lost its record.
    pub id: Option<VolumeId>,
    /// Namespace and name.
    pub claim: Option<(String, String)>,
    pub block: bool,
}

/// An image that is a volume already stays as it is.
pub fn import(backend: &Backend, request: &Import) -> Result<Summary> {
    let (session, name) = (backend.connect(&request.cluster, &Secrets::default())?, &request.image);
    ensure!(name.original() == *name, Invalid, "{name} is named like a deleted volume; use undelete, or rename it");
    let lock = NameLock::take(&session.image(&request.pool, name)?.pool, name.as_str())?;
    let mut stored = session.image(&request.pool, name)?;
    match &stored.record {
        Some(record) => {
            ensure!(record.state == State::Live, Precondition, "{stored} is unfinished or has been deleted");
            let is_here = stored.is_where_its_id_leads() || record.handle.is_some();
            ensure!(
                is_here,
                Precondition,
                "{stored} has the record of {}; if it is a copy, give it another name first",
                record.id
            );
            ensure!(
                request.id.as_ref().is_none_or(|id| *id == record.id),
                Conflict,
                "{stored} is the volume {}",
                record.id
            );
        }
        None => {
            if let Some(found) = legacy::identify(&session, &stored, &backend.instance)? {
                bail!(Precondition, "{stored} is ceph-csi's, and needs no import; its handle is {}", found.handle);
            }
            ensure!(
                !legacy::is_encrypted(&stored, None)?,
                Precondition,
                "ceph-csi has encrypted {stored}, and its key goes by its handle; use that, or a static volume"
            );
            stored.ensure_not_secondary(&stored.peek()?)?;
            let id =
                request.id.clone().map_or_else(|| id_for_existing(&stored.pool, name, Generation::random()?), Ok)?;
            let names_it = [ImageRef::Name(name.clone()), ImageRef::digest_of(name.as_str())].contains(&id.image);
            let leads_here = id.cluster == request.cluster
                && session.pools_for(&id.token)?.iter().any(|pool| pool.number() == stored.pool.number());
            ensure!(names_it && leads_here, Invalid, "the ID {id} does not lead to {stored}");
            if let Some(other) = session.holder(&id)? {
                bail!(Conflict, "the ID {id} is that of {other}");
            }
            let access = request.block.then(|| Access { modes: vec![AccessMode::OneNode], block: true });
            let record = Record::new(name, id, name.as_str(), backend.instance.as_str(), Strings::new());
            // A clone made by hand carries the claim of its parent.
            let owner = request
                .claim
                .clone()
                .map_or([None, None, None], |(namespace, claim)| [Some(claim), Some(namespace), None]);
            let owner =
                OWNER_KEYS.into_iter().zip(owner).map(|(key, value)| (key.to_owned(), value.map(String::into_bytes)));
            let is_kept = request.claim.is_none() && request.id.is_some();
            lock.confirm()?;
            stored.commit_with(
                Record { contents: Contents::Unknown, access, encryption: stored.inherited_encryption()?, ..record },
                owner.filter(|_| !is_kept).collect(),
            )?;
        }
    }
    Summary::of(backend, &session, &stored)?.ok_or_else(|| error!(Internal, "{stored} is no volume after its import"))
}

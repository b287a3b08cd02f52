//! A volume as the orchestrator sees it, and whether it fits a class.

use crate::error::Result;
use crate::id::VolumeRef;
use crate::params::{Class, Placement, Strings};
use crate::store::{ContentSource, VolumeImage};

/// A volume as the orchestrator sees it.
pub struct Volume {
    pub id: VolumeRef,
    pub size: u64,
    pub context: Strings,
    pub source: Option<ContentSource>,
    /// Empty if it can be used anywhere.
    pub topology: Strings,
}

/// Why this is not a volume of `class`, if it is not.
pub fn difference_from_class(image: &VolumeImage, class: &Class) -> Option<String> {
    // Nothing says which class an adopted volume was made with, and a moved one has left its class.
    let record = image.record.as_ref().filter(|record| record.handle.is_none() && record.home.is_none())?;
    let is_here = |placement: &&Placement| {
        placement.pool.as_str() == image.pool.name() || record.id.token.matches_pool(placement.pool.as_str())
    };
    let mut here = class.placements.iter().filter(is_here).peekable();
    let cluster = image.pool.cluster();
    if !(cluster.answers_to(&record.id.cluster) && cluster.answers_to(&class.cluster)) || here.peek().is_none() {
        return Some(format!("it is in pool {} of clusterID \"{}\"", image.pool, record.id.cluster));
    }
    let same = here.any(|placement| class.matches(placement, &record.parameters));
    (!same).then(|| format!("it was made with the parameters {:?}", record.parameters))
}

/// The context is for people and their tools. The node can do without it.
pub fn describe_volume(image: &VolumeImage) -> Result<Volume> {
    let record = image.own_record()?;
    let mut context = record.parameters.clone();
    for (key, value) in [
        ("clusterID", record.id.cluster.as_str()),
        ("pool", image.pool.name()),
        ("radosNamespace", image.pool.namespace().as_str()),
        ("imageName", &record.image),
    ] {
        context.extend((!value.is_empty()).then(|| (key.to_owned(), value.to_owned())));
    }
    Ok(Volume {
        id: record.reference(),
        size: image.capacity(),
        context,
        source: record.source.clone(),
        topology: record.topology.clone(),
    })
}

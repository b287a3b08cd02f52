//! Whose volumes a command is about, where orchestrator clusters share a pool and an instance ID.
//!
//! Only the `--clustername` on an image tells them apart. Images without one count as a cluster of their own.

use std::collections::BTreeSet;
use std::fmt::Display;

use crate::error::{Result, ensure};
use crate::store::{CLUSTER_NAME_KEY, VolumeImage};

/// With neither field set, the operator has not chosen.
#[derive(Clone, Default)]
pub struct Membership {
    pub name: Option<String>,
    /// Whether images with no cluster's name belong.
    pub unnamed: bool,
}

pub fn cluster_name_of(image: &VolumeImage) -> Option<String> {
    image.label(CLUSTER_NAME_KEY)
}

impl Membership {
    pub fn is_chosen(&self) -> bool {
        self.name.is_some() || self.unnamed
    }

    /// For what the operator has named by its ID, which needs no other proof.
    pub fn or_unnamed(&self) -> Self {
        Self { unnamed: self.is_chosen(), ..self.clone() }
    }

    pub fn admits(&self, name: Option<&str>) -> bool {
        !self.is_chosen() || name.map_or(self.unnamed, |name| self.name.as_deref() == Some(name))
    }

    /// Whether the image is provably another cluster's.
    pub fn excludes(&self, image: &VolumeImage) -> bool {
        self.is_chosen() && !self.or_unnamed().admits(cluster_name_of(image).as_deref())
    }

    /// For a check that leaves out other clusters' images: the warning for a PV that names such an image.
    pub fn warning_if_excluded(&self, image: &VolumeImage) -> Option<String> {
        let name = cluster_name_of(image).filter(|_| self.excludes(image))?;
        Some(format!(
            "its {image} carries the cluster name {name:?}, so it was not checked; give that as --clustername"
        ))
    }

    pub fn ensure_not_foreign(&self, subject: impl Display, name: Option<&str>) -> Result<()> {
        ensure!(
            self.or_unnamed().admits(name),
            Invalid,
            "{subject} belongs to the cluster {:?}; give that as --clustername if you mean it",
            name.unwrap_or_default()
        );
        Ok(())
    }

    /// `names` are those on the volumes that a command has found. Fails if it cannot tell which are meant.
    pub fn ensure_clear<'a>(&self, names: impl IntoIterator<Item = Option<&'a str>>) -> Result<()> {
        let names: BTreeSet<_> = names.into_iter().collect();
        if names.contains(&None) && !self.admits(None) {
            tracing::warn!("volumes with no cluster's name are left out; add --unnamed if they are this cluster's");
        }
        let choice =
            |name: &Option<&str>| name.map_or("--unnamed".to_owned(), |name| format!("--clustername={name:?}"));
        ensure!(
            self.is_chosen() || names.len() < 2,
            Invalid,
            "the volumes are those of several clusters; choose from {}",
            names.iter().map(choice).collect::<Vec<_>>().join(", ")
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_chosen_cluster_is_admitted() {
        for (name, unnamed, admitted) in [
            (None, false, [true, true, true]),
            (None, true, [false, false, true]),
            (Some("a"), false, [true, false, false]),
            (Some("a"), true, [true, false, true]),
        ] {
            let membership = Membership { name: name.map(str::to_owned), unnamed };
            assert_eq!([Some("a"), Some("b"), None].map(|name| membership.admits(name)), admitted);
            assert_eq!(membership.ensure_clear([Some("a"), None]).is_ok(), membership.is_chosen());
            assert!(membership.ensure_clear([Some("a"), Some("a")]).is_ok());
        }
    }
}

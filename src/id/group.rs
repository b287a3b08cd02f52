//! Volume group IDs: `g1:<clusterID>:<token>:<group>`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::names::{ClusterId, ImageName};
use super::token::{Parts, Token};
use crate::error::Result;

/// Its generation is not random: it tells which Ceph cluster issued the ID.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(into = "String", try_from = "String")]
pub struct GroupId {
    pub cluster: ClusterId,
    pub token: Token,
    pub name: ImageName,
}

impl GroupId {
    pub fn parse(text: &str) -> Result<Option<Self>> {
        Parts::parse('g', text, |Parts { cluster, token, subject }| {
            Some(Self { cluster, token, name: ImageName::new(subject).ok()? })
        })
    }

    /// Two sites that are asked for one group issue IDs that differ in their tokens.
    pub fn is_same_group(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.token.spell('g', &self.cluster, self.name.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::id::GroupSnapshotId;

    #[test]
    fn the_documented_id_is_a_group_and_no_group_snapshot() {
        let mut ids =
            include_str!("../../docs/formats.md").split_whitespace().filter(|word| word.starts_with("g1:rook"));
        let text = ids.find(|id| !id.contains('@')).unwrap();
        assert_eq!(GroupId::parse(text).unwrap().unwrap().to_string(), text);
        assert_eq!(GroupSnapshotId::parse(text), Ok(None));
        assert!(GroupId::parse(&text[..text.len() - 1]).is_err());
    }
}

//! The fixed-width part of an ID: where the image is, and which of its namesakes it is.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::digest::digest;
use super::names::{ClusterId, Namespace, PoolName};
use crate::error::{Result, ensure, error};

const VERSION: u32 = 1;
pub const TOKEN_CHARS: usize = 20;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct PoolNumber(pub u32);

/// Tells apart things that had the same name at different times.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Generation(pub [u8; 3]);

impl Generation {
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 3];
        getrandom::fill(&mut bytes).map_err(|cause| error!(Internal, "no random bytes: {cause}"))?;
        Ok(Self(bytes))
    }
}

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Token {
    pub pool_number: PoolNumber,
    pool_digest: [u8; 3],
    namespace_digest: [u8; 2],
    pub generation: Generation,
}

impl Token {
    pub fn new(pool_number: PoolNumber, pool: &PoolName, namespace: &Namespace, generation: Generation) -> Self {
        Self {
            pool_number,
            pool_digest: digest(&[pool.as_str().as_bytes()]),
            namespace_digest: digest(&[namespace.as_str().as_bytes()]),
            generation,
        }
    }

    pub fn matches_pool(&self, name: &str) -> bool {
        self.pool_digest == digest(&[name.as_bytes()])
    }

    pub fn matches_namespace(&self, namespace: &Namespace) -> bool {
        self.namespace_digest == digest(&[namespace.as_str().as_bytes()])
    }

    /// The whole ID, with a checksum over all its parts sealed into the token.
    pub(super) fn spell(&self, kind: char, cluster: &ClusterId, subject: &str) -> String {
        let (scheme, cluster) = (format!("{kind}{VERSION}"), cluster.as_str());
        let mut bytes =
            [&self.pool_number.0.to_be_bytes()[..], &self.pool_digest, &self.namespace_digest, &self.generation.0]
                .concat();
        bytes.extend(digest::<3>(&[scheme.as_bytes(), cluster.as_bytes(), &bytes, subject.as_bytes()]));
        format!("{scheme}:{cluster}:{}:{subject}", URL_SAFE_NO_PAD.encode(bytes))
    }

    fn decode_unchecked(text: &str) -> Option<Self> {
        let bytes: [u8; 15] = URL_SAFE_NO_PAD.decode(text).ok()?.try_into().ok()?;
        let [n0, n1, n2, n3, p0, p1, p2, s0, s1, g0, g1, g2, ..] = bytes;
        Some(Self {
            pool_number: PoolNumber(u32::from_be_bytes([n0, n1, n2, n3])),
            pool_digest: [p0, p1, p2],
            namespace_digest: [s0, s1],
            generation: Generation([g0, g1, g2]),
        })
    }
}

/// What all kinds of ID have.
pub(super) struct Parts<'a> {
    pub cluster: ClusterId,
    pub token: Token,
    pub subject: &'a str,
}

impl<'a> Parts<'a> {
    /// `None` for a string that names nothing of this kind. An ID that is damaged, or that a later release
    /// could serve, is an error, so that what it names is never reported as deleted.
    pub fn parse<T>(kind: char, text: &'a str, build: impl FnOnce(Self) -> Option<T>) -> Result<Option<T>> {
        let fields: Vec<&str> = text.splitn(4, ':').collect();
        let version = fields.first().and_then(|scheme| scheme.trim_start().strip_prefix(kind)?.parse::<u32>().ok());
        ensure!(
            version.is_none_or(|version| version <= VERSION || fields.len() < 4),
            Precondition,
            "ID {text:?} is of a later format than this rbd-csi knows; upgrade the driver"
        );
        if version != Some(VERSION) || fields.len() < 2 {
            return Ok(None);
        }
        let split = || {
            let [_, cluster, token, subject] = fields[..] else { return None };
            Some(Self { cluster: ClusterId::new(cluster).ok()?, token: Token::decode_unchecked(token)?, subject })
        };
        // Spelling it again checks the scheme and the checksum.
        let parts = split().filter(|parts| parts.token.spell(kind, &parts.cluster, parts.subject) == text);
        parts.map(build).ok_or_else(|| error!(Invalid, "ID {text:?} is damaged; it may be cut short or mistyped"))
    }
}

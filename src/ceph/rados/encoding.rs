//! Ceph's binary encoding, as far as the calls on object classes need it.

/// Builds the input of a call on an object class. All numbers are little-endian.
#[derive(Default)]
pub struct Encoder(Vec<u8>);

impl Encoder {
    pub fn byte(mut self, value: u8) -> Self {
        self.0.push(value);
        self
    }

    pub fn u32(mut self, value: u32) -> Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    pub fn u64(mut self, value: u64) -> Self {
        self.0.extend(value.to_le_bytes());
        self
    }

    /// Appends a count or a length. Nothing that the driver sends comes near the 32-bit limit.
    pub fn length(self, value: usize) -> Self {
        self.u32(u32::try_from(value).unwrap_or(u32::MAX))
    }

    pub fn string(self, value: impl AsRef<[u8]>) -> Self {
        let mut encoder = self.length(value.as_ref().len());
        encoder.0.extend(value.as_ref());
        encoder
    }

    /// Wraps what was encoded as version 1 of a struct.
    pub fn into_struct(self) -> Self {
        Self::default().with_struct(1, self)
    }

    /// Appends a struct of this version, marked as compatible with readers of version 1.
    pub fn with_struct(self, version: u8, fields: Self) -> Self {
        self.byte(version).byte(1).string(fields.0)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

/// Decodes the string at the start of `bytes`, which is a 32-bit length followed by UTF-8 text.
pub fn decode_string(bytes: &[u8]) -> Option<String> {
    let (length, rest) = bytes.split_first_chunk()?;
    let text = rest.get(..usize::try_from(u32::from_le_bytes(*length)).ok()?)?;
    String::from_utf8(text.to_vec()).ok()
}

pub fn decode_u64(bytes: &[u8]) -> Option<u64> {
    bytes.first_chunk().copied().map(u64::from_le_bytes)
}

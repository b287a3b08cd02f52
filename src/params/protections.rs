//! Unknown keys that ask for a protection. Passing over one would leave data in the clear, or
//! not kept, or not kept apart, while the class's author believes otherwise.

/// Keys under these domains are an orchestrator's or a sidecar's, and are never meant for the driver.
const ORCHESTRATOR_DOMAINS: [&str; 3] = ["k8s.io", "kubernetes.io", "openshift.io"];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum Topic {
    Keys,
    Encryption,
    Retention,
    Replication,
    Limits,
    Namespace,
}

struct Vocabulary {
    topic: Topic,
    /// These count anywhere in a key.
    stems: &'static [&'static str],
    /// These count only as a whole word, since longer words contain them.
    words: &'static [&'static str],
    /// These count also with one wrong letter.
    long_words: &'static [&'static str],
}

/// The first that fits gives the advice.
const VOCABULARIES: [Vocabulary; 6] = [
    Vocabulary {
        topic: Topic::Keys,
        stems: &["kms", "kmip", "vault", "passphrase", "keyid", "secretkey", "masterkey"],
        words: &["key", "keys", "dek", "kek", "cmk", "byok", "hsm"],
        long_words: &[],
    },
    Vocabulary {
        topic: Topic::Encryption,
        stems: &["crypt", "luks", "cipher", "integrity", "atrest"],
        words: &["aes", "enc", "secure"],
        long_words: &["encrypt", "encrypted", "encryption"],
    },
    Vocabulary {
        topic: Topic::Retention,
        stems: &["retain", "retention", "trash", "delet", "reclaim", "purge", "expir", "recycle", "preserve"],
        words: &["keep", "ttl", "protect", "protected", "protection"],
        long_words: &["retention"],
    },
    Vocabulary {
        topic: Topic::Replication,
        stems: &["replica", "mirror", "failover", "disaster", "redundan"],
        words: &["repl", "copies", "rpo", "dr"],
        long_words: &["replication", "mirroring"],
    },
    Vocabulary {
        topic: Topic::Limits,
        stems: &["iops", "bps", "qos", "throttl", "bandwidth", "throughput", "quota", "burst", "persec", "ratelimit"],
        words: &["limit", "limits", "limited", "max", "maximum"],
        long_words: &[],
    },
    Vocabulary { topic: Topic::Namespace, stems: &["namespace"], words: &["ns"], long_words: &["namespace"] },
];

/// What to write instead of the unknown `key`, if it asks for a protection. `known` are the keys of its class.
pub fn advice(key: &str, known: &[&str]) -> Option<String> {
    let name = match key.rsplit_once('/') {
        Some((domain, _)) if is_orchestrators(domain) => return None,
        Some((_, name)) => name,
        None => key,
    };
    let words = words_of(name);
    let joined = words.concat();
    let topic = VOCABULARIES.iter().find(|vocabulary| vocabulary.fits(&words, &joined))?.topic;
    // Such as `csiProvisionerSecretNamespace`, which says where an orchestrator finds a Secret.
    if topic == Topic::Namespace && joined.ends_with("secretnamespace") {
        return None;
    }
    Some(topic.advice(&joined, known))
}

fn is_orchestrators(domain: &str) -> bool {
    let is_within = |parent| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    ORCHESTRATOR_DOMAINS.into_iter().any(is_within)
}

/// In lower case: `kmsKeyID` and `KMS_KEY_ID` both give `kms`, `key` and `id`.
fn words_of(name: &str) -> Vec<String> {
    let (mut spaced, mut previous) = (String::new(), ' ');
    let mut letters = name.chars().peekable();
    while let Some(letter) = letters.next() {
        let starts_word = previous.is_lowercase() || letters.peek().is_some_and(|next| next.is_lowercase());
        if letter.is_uppercase() && starts_word {
            spaced.push(' ');
        }
        spaced.push(if letter.is_alphabetic() { letter.to_ascii_lowercase() } else { ' ' });
        previous = letter;
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

impl Vocabulary {
    fn fits(&self, words: &[String], joined: &str) -> bool {
        let is_near = |word: &str, long: &str| word.len() <= long.len() + 1 && strsim::osa_distance(word, long) <= 1;
        let is_listed = |word: &String| {
            self.words.contains(&word.as_str()) || self.long_words.iter().any(|long| is_near(word, long))
        };
        self.stems.iter().any(|stem| joined.contains(stem)) || words.iter().any(is_listed)
    }
}

impl Topic {
    fn advice(self, joined: &str, known: &[&str]) -> String {
        let place = |key: &str, class: &str| match known.contains(&key) {
            true => format!("use {key:?}"),
            false => format!("use {key:?} in the {class}"),
        };
        match self {
            Self::Keys => format!(
                "to choose where keys are kept, {}, with \"encrypted\" set to true",
                place("encryptionKMSID", "StorageClass")
            ),
            Self::Encryption => format!("to encrypt volumes, {}", place("encrypted", "StorageClass")),
            Self::Retention => format!(
                "to keep deleted volumes for a time, {}; reclaimPolicy and deletionPolicy stand beside a class's parameters",
                place("retention", "StorageClass")
            ),
            Self::Replication => format!(
                "to mirror volumes, {}; the number of copies in one cluster is the pool's size",
                place("mirroringMode", "VolumeReplicationClass")
            ),
            Self::Limits => format!(
                "to limit a volume's I/O, {}; docs/parameters.md lists all limits",
                place(&nearest_limit(joined), "StorageClass or VolumeAttributesClass")
            ),
            Self::Namespace => {
                "to choose a RADOS namespace, use a \"clusterID\" whose config entry has it as rbd.radosNamespace"
                    .into()
            }
        }
    }
}

fn nearest_limit(joined: &str) -> String {
    let has = |stem| joined.contains(stem);
    let direction = match (has("read"), has("write")) {
        (true, false) => "Read",
        (false, true) => "Write",
        _ => "",
    };
    let unit = if ["bps", "byte", "bandwidth", "throughput"].into_iter().any(has) { "Bps" } else { "Iops" };
    format!("max{direction}{unit}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_for_protection_gets_the_right_key() {
        for (keys, right) in [
            ("encryption enableEncryption ENCRYPT_AT_REST encrpytion luks example.com/encrypted", "\"encrypted\""),
            ("kmsKeyId encryptionKey vaultAddress key-name notk8s.io/kms", "\"encryptionKMSID\""),
            ("retain retentionPeriod retensionDays reclaimPolicy keepFor softDelete", "\"retention\""),
            ("namespace rbdNamespace RADOS_NS namepsace", "rbd.radosNamespace"),
            ("replicas numberOfReplicas mirroring replication-type", "\"mirroringMode\""),
            ("iops qos ioLimit IOPSLimit", "\"maxIops\""),
            ("rbd_qos_write_bps_limit writeBandwidth", "\"maxWriteBps\""),
        ] {
            for key in keys.split(' ') {
                assert!(advice(key, &[]).is_some_and(|advice| advice.contains(right)), "{key}");
            }
        }
    }

    #[test]
    fn what_real_classes_carry_is_let_through() {
        let keys = "team tier description monitors adminId journalPool monValueFromSecret delimiter monkey hotkeys \
                    adminSecretNamespace csiNodeStageSecretNamespace volumeHealerContext example.com/owner \
                    replication.storage.openshift.io/replication-secret-name keyrotation.csiaddons.openshift.io/schedule";
        for key in keys.split_whitespace() {
            assert_eq!(advice(key, &[]), None, "{key}");
        }
    }
}

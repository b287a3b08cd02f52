//! The `mapOptions` and `unmapOptions` parameters, in ceph-csi's syntax: `krbd:a,b=1;nbd:c`.

use crate::error::{Result, bail, ensure};

#[derive(Clone, Copy)]
enum Value {
    None,
    Number,
    OneOf(&'static [&'static str]),
    Word,
}

/// What the driver sets itself (`name`, `key`, `secret`, `_pool_ns`, `fsid`) is not here.
fn krbd_option(name: &str) -> Option<Value> {
    Some(match name {
        "abort_on_full"
        | "cephx_require_signatures"
        | "cephx_sign_messages"
        | "crc"
        | "exclusive"
        | "lock_on_read"
        | "nocephx_require_signatures"
        | "nocephx_sign_messages"
        | "nocrc"
        | "noshare"
        | "notcp_nodelay"
        | "notrim"
        | "read_only"
        | "read_write"
        | "ro"
        | "rw"
        | "rxbounce"
        | "share"
        | "tcp_nodelay"
        | "udev"
        | "noudev" => Value::None,
        "alloc_size"
        | "lock_timeout"
        | "mount_timeout"
        | "osd_idle_ttl"
        | "osd_request_timeout"
        | "osdkeepalive"
        | "queue_depth" => Value::Number,
        "compression_hint" => Value::OneOf(&["none", "compressible", "incompressible"]),
        "ms_mode" => Value::OneOf(&["legacy", "crc", "secure", "prefer-crc", "prefer-secure"]),
        "read_from_replica" => Value::OneOf(&["no", "balance", "localize"]),
        "crush_location" | "ip" => Value::Word,
        _ => return None,
    })
}

/// It is the same for an option and its opposite.
fn subject_of(name: &str) -> &str {
    match name {
        "read_only" | "read_write" | "rw" => "ro",
        _ => name.strip_prefix("no").unwrap_or(name),
    }
}

fn nbd_option(name: &str) -> Option<Value> {
    Some(match name {
        "exclusive" | "notrim" | "quiesce" | "read-only" | "try-netlink" => Value::None,
        "io-timeout" | "max-part" | "nbds-max" | "reattach-timeout" | "timeout" => Value::Number,
        _ if ["rbd-", "debug-", "ms-"].iter().any(|family| name.starts_with(family)) => Value::Word,
        _ => return None,
    })
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct OptionList(Vec<(String, Option<String>)>);

impl OptionList {
    pub fn has(&self, name: &str) -> bool {
        self.0.iter().any(|(found, _)| found == name)
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.0.iter().rfind(|(found, _)| found == name)?.1.as_deref()
    }

    /// As `name` or `name=value`.
    pub fn words_without(&self, names: &[&str]) -> Vec<String> {
        let kept = self.0.iter().filter(|(name, _)| !names.contains(&name.as_str()));
        kept.map(|(name, value)| value.as_ref().map_or_else(|| name.clone(), |value| format!("{name}={value}")))
            .collect()
    }

    fn check(&self, mounter: &str, lookup: impl Fn(&str) -> Option<Value>) -> Result<()> {
        let is_word =
            |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:|".contains(c));
        for (name, value) in &self.0 {
            let Some(wanted) = lookup(name).filter(|_| is_word(name)) else {
                bail!(Invalid, "{name:?} is not a {mounter} option that can be set; docs/parameters.md lists them");
            };
            let value = value.as_deref();
            let (fits, expected) = match wanted {
                Value::None => (value.is_none(), "no value".to_owned()),
                Value::Number => (value.is_some_and(|text| text.parse::<u32>().is_ok()), "a number".to_owned()),
                Value::OneOf(choices) => (value.is_some_and(|text| choices.contains(&text)), choices.join(" or ")),
                Value::Word => (value.is_some_and(is_word), "a value of letters, digits and any of _-.:|".to_owned()),
            };
            ensure!(fits, Invalid, "the {mounter} option {name} takes {expected}");
        }
        Ok(())
    }
}

#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct MapOptions {
    pub krbd: OptionList,
    pub nbd: OptionList,
}

impl MapOptions {
    pub fn parse(text: &str) -> Result<Self> {
        let options = Self::split(text)?;
        options.krbd.check("krbd", krbd_option)?;
        options.nbd.check("nbd", nbd_option)?;
        Ok(options)
    }

    /// Adds those of `rbd_default_map_options` that say something new, as `rbd map` does.
    pub fn add_krbd_defaults(&mut self, text: &str) -> Result<()> {
        let defaults = Self::parse(&format!("krbd:{text}"))?.krbd.0;
        let is_new = |(name, _): &(String, _)| self.krbd.0.iter().all(|(own, _)| subject_of(own) != subject_of(name));
        let new: Vec<_> = defaults.into_iter().filter(is_new).collect();
        self.krbd.0.extend(new);
        Ok(())
    }

    /// For rbd-nbd in krbd's place: it must encrypt wherever krbd was to.
    pub fn carry_mode_to_nbd(&mut self) {
        let modes = match self.krbd.value("ms_mode") {
            Some("secure") => "secure",
            Some("prefer-secure") => "secure,crc",
            _ => return,
        };
        for name in ["ms-client-mode", "ms-mon-client-mode"] {
            if !self.nbd.has(name) {
                self.nbd.0.push((name.to_owned(), Some(modes.to_owned())));
            }
        }
    }

    /// Makes reads go to the OSD nearest to `location`, unless the options already say where.
    pub fn read_near(&mut self, location: &[(String, String)]) -> Result<()> {
        if location.is_empty() {
            return Ok(());
        }
        let joined = |within, between| {
            Some(location.iter().map(|(kind, name)| format!("{kind}{within}{name}")).collect::<Vec<_>>().join(between))
        };
        let policy = || Some("localize".to_owned());
        let krbd = OptionList(vec![
            ("read_from_replica".to_owned(), policy()),
            ("crush_location".to_owned(), joined(':', "|")),
        ]);
        krbd.check("krbd", krbd_option)?;
        let nbd =
            [("rbd-read-from-replica-policy".to_owned(), policy()), ("crush-location".to_owned(), joined('=', ","))];
        for (list, additions) in [(&mut self.krbd, krbd.0), (&mut self.nbd, nbd.into())] {
            let missing: Vec<_> = additions.into_iter().filter(|(name, _)| !list.has(name)).collect();
            list.0.extend(missing);
        }
        Ok(())
    }

    fn split(text: &str) -> Result<Self> {
        let mut options = Self::default();
        for item in text.split(';').filter(|item| !item.trim().is_empty()) {
            let (mounter, list) = item.split_once(':').unwrap_or(("krbd", item));
            let pairs = list.split(',').map(str::trim).filter(|option| !option.is_empty()).map(|option| {
                option.split_once('=').map_or((option, None), |(name, value)| (name, Some(value.to_owned())))
            });
            match mounter.trim().to_ascii_lowercase().as_str() {
                "krbd" => options.krbd.0.extend(pairs.map(|(name, value)| (name.to_owned(), value))),
                // Ceph's programs take `_` and `-` alike.
                "nbd" => options.nbd.0.extend(pairs.map(|(name, value)| (name.replace('_', "-"), value))),
                _ => bail!(Invalid, "a list with a ':' in it must start with krbd: or nbd:"),
            }
        }
        Ok(options)
    }
}

#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct UnmapOptions {
    pub force_krbd: bool,
    pub force_nbd: bool,
}

impl UnmapOptions {
    pub fn parse(text: &str) -> Result<Self> {
        let MapOptions { krbd, nbd } = MapOptions::split(text)?;
        krbd.check("krbd unmap", |name| matches!(name, "force" | "udev" | "noudev").then_some(Value::None))?;
        nbd.check("nbd unmap", |name| (name == "force").then_some(Value::None))?;
        Ok(Self { force_krbd: krbd.has("force"), force_nbd: nbd.has("force") })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    #[test]
    fn lists_go_to_their_mounter_and_none_is_dropped() {
        let options =
            MapOptions::parse("notrim;; KRBD :queue_depth=64, crush_location=zone:a|host:b;nbd:io_timeout=9").unwrap();
        assert_eq!(options.krbd.words_without(&[]), ["notrim", "queue_depth=64", "crush_location=zone:a|host:b"]);
        assert_eq!(options.nbd.value("io-timeout"), Some("9"));
        assert_eq!(UnmapOptions::parse("force,noudev"), Ok(UnmapOptions { force_krbd: true, force_nbd: false }));
    }

    #[test]
    fn a_class_wins_over_the_sites_defaults_also_by_an_opposite() {
        let mut options = MapOptions::parse("noshare,rw,queue_depth=8").unwrap();
        options.add_krbd_defaults("share,read_only,queue_depth=9,ms_mode=secure,crush_location=zone:a").unwrap();
        assert_eq!(
            options.krbd.words_without(&[]),
            ["noshare", "rw", "queue_depth=8", "ms_mode=secure", "crush_location=zone:a"]
        );
        options.carry_mode_to_nbd();
        assert_eq!(options.nbd.value("ms-client-mode"), Some("secure"));
        assert!(options.add_krbd_defaults("name=admin").is_err());
    }

    #[test]
    fn options_that_reach_past_the_mapping_are_refused() {
        for text in [
            "name=admin",
            "secret=x",
            "_pool_ns=other",
            "queue_depth=1 pool image",
            "queue_depth",
            "ms_mode=fast",
            "crush_location=zone:a",
            "nbd:keyfile=x",
            "nbd:quiesce-hook=x",
            "nbd:device=x",
            "nbd:rbd-plugins=/x",
        ] {
            assert!(MapOptions::parse(text).is_err(), "{text}");
        }
        assert!(UnmapOptions::parse("full").is_err());
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_accepted_option_is_one_word(text in "((krbd:|nbd:)(ip=|rbd-x=|ro|notrim)[a-z ,=\n\t;/]{0,4};){1,2}") {
            if let Ok(MapOptions { krbd, nbd }) = MapOptions::parse(&text) {
                for word in krbd.words_without(&[]).into_iter().chain(nbd.words_without(&[])) {
                    prop_assert!(!word.contains([' ', ',', '\n', '\t', '/']) && word.matches('=').count() <= 1);
                }
            }
        }
    }
}

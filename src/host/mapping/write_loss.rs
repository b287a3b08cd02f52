//! Decides whether writes that a workload has made may be given up. It does no I/O.

/// What can still become of the writes that the kernel holds for a device.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PendingWrites {
    /// A flush has failed, but the device answers reads.
    RefusedForNow,
    /// The daemon has died, and a new one may yet be started.
    AwaitingDaemon,
    /// The device is dead, or they must never reach the image, as on a node that is fenced.
    Unsavable,
}

impl PendingWrites {
    /// After a flush has failed.
    pub fn on_device(has_daemon: bool, answers_reads: bool) -> Self {
        if has_daemon && answers_reads { Self::RefusedForNow } else { Self::Unsavable }
    }

    /// `is_forced` is the unmap option `force`.
    pub fn may_be_given_up(self, is_forced: bool) -> bool {
        is_forced || self == Self::Unsavable
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_are_given_up_only_by_force_or_when_nothing_can_save_them() {
        for (writes, without_force) in [
            (PendingWrites::on_device(true, true), false),
            (PendingWrites::on_device(true, false), true),
            (PendingWrites::on_device(false, false), true),
            (PendingWrites::AwaitingDaemon, false),
        ] {
            assert_eq!([false, true].map(|force| writes.may_be_given_up(force)), [without_force, true], "{writes:?}");
        }
    }
}

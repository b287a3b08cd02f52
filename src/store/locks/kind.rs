//! Every kind of lock, its name in Ceph, and the order in which the kinds are taken.

/// The kinds of lock, from the first that a thread takes to the last. A variant's position is its rank.
///
/// A thread may wait for a lock only if every lock that it holds has a lower rank. Two processes then cannot wait for
/// each other. There are three exceptions:
///
/// - An attempt that does not wait cannot deadlock, so it is allowed at any time. For example, a move that holds its
///   locks tries to purge a copy that it has discarded.
/// - A thread may hold several [`Self::Name`] locks.
/// - A thread may hold several [`Self::Move`] locks.
///
/// Every wait has a timeout. Where the last two exceptions let two processes wait for each other, one process fails
/// with a retryable error after that timeout and releases its locks.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum LockKind {
    /// A replication call on a group locks the name of each member while it holds this lock.
    VolumeGroup,
    /// A group snapshot locks the names of its members while it holds this lock.
    GroupSnapshot,
    /// A move holds this lock from start to end, first in the source pool and then in the target pool. Two moves of one
    /// volume start from the same source pool, so the first of the two locks decides between them.
    Move,
    /// A move of a clone holds this lock while it copies, and locks the volume's name for each pass.
    Flatten,
    /// A move holds this lock while it waits for the volume to become idle, and then locks the name for the cutover.
    Cutover,
    /// Most operations on a volume start with this lock. These operations hold several:
    ///
    /// | Operation | Order |
    /// |---|---|
    /// | Create | The new name in each pool of the class, by pool number, and then the name of the source |
    /// | Group snapshot | The members, sorted by the image names in their IDs |
    /// | Cutover of a move | The source pool, and then the target pool |
    /// | Import, hand-back, and cleanup after ceph-csi | The image that the operation is about, and then other names |
    ///
    /// These orders can conflict. A repeated create whose class has both pools of a move meets the cutover in the
    /// opposite order if the target pool has the lower number. The cutover keeps its order because version 0.2 uses the
    /// same order, and any process that looks up the volume may finish the cutover.
    Name,
    /// The `undelete` and `purge` commands wait for this lock while they hold the name.
    Purge,
    /// A node maps the image, and may open its LUKS header, while it holds this lock.
    JournalReplay,
    /// A node takes this lock after it has mapped the image and has released the mapping lock.
    LuksFormat,
    /// A cutover, a revert, a demotion and a hand-back take this lock under the name lock, to keep the nodes out.
    Mapping,
    /// Any write of a record may take this lock, under any other lock.
    Records,
}

impl LockKind {
    /// Returns the name under which Ceph stores the lock on `key`. Other versions of the driver exclude this version by
    /// these names, so they must never change.
    pub fn subject(self, key: &str) -> String {
        let prefix = match self {
            Self::VolumeGroup => "group@",
            Self::GroupSnapshot | Self::Name => "",
            Self::Move => "move@",
            Self::Flatten => "flatten@",
            Self::Cutover => "changeover@",
            Self::Purge => "purge@",
            Self::JournalReplay => "replay@",
            Self::LuksFormat => "luks@",
            Self::Mapping => "map@",
            Self::Records => "records@",
        };
        format!("{prefix}{key}")
    }

    /// Whether a thread that holds a lock of the kind `held` may wait for a lock of this kind.
    pub fn may_follow(self, held: Self) -> bool {
        if self == held {
            return matches!(self, Self::Name | Self::Move);
        }
        self > held
    }
}

#[cfg(test)]
mod tests {
    use super::LockKind;

    #[test]
    fn subjects_are_those_of_version_0_2() {
        let subjects = [
            (LockKind::VolumeGroup, "group@key"),
            (LockKind::GroupSnapshot, "key"),
            (LockKind::Move, "move@key"),
            (LockKind::Flatten, "flatten@key"),
            (LockKind::Cutover, "changeover@key"),
            (LockKind::Name, "key"),
            (LockKind::Purge, "purge@key"),
            (LockKind::JournalReplay, "replay@key"),
            (LockKind::LuksFormat, "luks@key"),
            (LockKind::Mapping, "map@key"),
            (LockKind::Records, "records@key"),
        ];
        for (kind, subject) in subjects {
            assert_eq!(kind.subject("key"), subject);
        }
    }
}

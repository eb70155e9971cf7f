//! How specialised warps hand work to each other. These types own their barriers, so no kernel computes a parity.

mod baton;
mod cue;
mod inbox;
mod mailbox;
mod outbox;
mod parcel;
mod ping_pong;
mod progress;
mod relay;
mod ring;
mod stages;
mod swap;
mod tally;

pub use baton::{Baton, Issuer, Member};
pub use cue::{Cue, CueEnd};
pub use inbox::Inbox;
pub use mailbox::{Mailbox, Receiver, Sender};
pub use outbox::{Courier, Destination, Dispatch, Outbox};
pub use parcel::{OpenParcel, Parcel, ParcelEnd};
pub use ping_pong::PingPong;
pub use progress::Progress;
pub use relay::{Relay, RelayEnd};
pub use ring::{Filling, Lease, Reader, Ring, Vacancy, Widener, Writer};
pub use swap::{Swap, SwapEnd, Trade};
pub use tally::Tally;

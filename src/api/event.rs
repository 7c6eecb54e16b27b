//! Events as kubectl reads them: of the core group, in JSON.

use serde_json::{Value, json};

use super::{Encoding, Malformed, Resource, proto, schema, transcode};

/// The fields that `events.k8s.io` names otherwise, and their names in the core group.
const RENAMED: [(&str, &str); 3] =
    [("regarding", "involvedObject"), ("note", "message"), ("reportingController", "reportingComponent")];

/// The body of a create of either resource of Events. A protobuf field that is not shown anywhere is left out.
pub fn read(resource: &Resource, encoding: Encoding, body: &[u8]) -> Result<Value, Malformed> {
    let table = if resource.group.is_empty() { schema::CORE_EVENT } else { schema::EVENT };
    let mut event = match encoding {
        Encoding::Json => serde_json::from_slice(body)?,
        Encoding::Protobuf => transcode::read_message(table, proto::unwrap(body)?.1)?,
    };
    for (theirs, of_core) in RENAMED {
        let value = event.remove(theirs);
        event.extend(value.map(|value| (of_core.into(), value)));
    }
    event.extend([("kind".into(), json!("Event")), ("apiVersion".into(), json!("v1"))]);
    Ok(event.into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Kind;

    #[test]
    fn a_note_becomes_a_message_and_damage_causes_no_panic() {
        let newer = Resource::new("events.k8s.io", "v1", "events");
        let protobuf = proto::wrap(&Kind::new("events.k8s.io/v1", "Event"), b"\x42\x03\x1a\x01p\x52\x02hi");
        let json = br#"{"regarding": {"name": "p"}, "note": "hi"}"#.to_vec();
        for (encoding, body) in [(Encoding::Protobuf, protobuf), (Encoding::Json, json)] {
            let event = read(&newer, encoding, &body).unwrap();
            assert_eq!([&event["involvedObject"]["name"], &event["message"]], ["p", "hi"]);
            for mut rng in (0..2000).map(fastrand::Rng::with_seed) {
                let mut damaged = body.clone();
                damaged[rng.usize(..body.len())] = rng.u8(..);
                damaged.truncate(rng.usize(..body.len() * 2));
                let _ = read(&newer, encoding, &damaged);
            }
        }
    }
}

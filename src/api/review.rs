//! TokenReviews and access reviews, in either encoding. The spec is the question, and the status is the answer.

use bytes::Bytes;
use serde_json::Value;

use super::{Encoding, Field, Malformed, Part, Resource, proto, schema, transcode};

const SPEC: Field = Field("spec", 2);
const STATUS: Field = Field("status", 3);

/// Whether a create of this resource only asks a question.
pub fn is_review(resource: &Resource) -> bool {
    resource.is("authentication.k8s.io", "tokenreviews")
        || resource.is("authorization.k8s.io", "subjectaccessreviews")
        || resource.is("authorization.k8s.io", "selfsubjectaccessreviews")
}

/// The body of a request for a review, or of its reply.
pub struct Review {
    encoding: Encoding,
    body: Bytes,
    message: Part,
}

impl Review {
    /// Its fields are checked only when they are read.
    pub fn parse(encoding: Encoding, body: &Bytes) -> Result<Self, Malformed> {
        let message =
            if encoding == Encoding::Protobuf { body.slice_ref(proto::unwrap(body)?.1) } else { body.clone() };
        Ok(Self { encoding, body: body.clone(), message: Part::new(encoding, message) })
    }

    /// The bytes of its spec. A client encodes the same question the same way each time.
    pub fn question(&self) -> Result<Bytes, Malformed> {
        Ok(self.message.get(SPEC)?.bytes().clone())
    }

    /// The token that a TokenReview asks about.
    pub fn token(&self) -> Result<String, Malformed> {
        self.message.get(SPEC)?.text(Field("token", 1))
    }

    /// The bytes of its status.
    pub fn answer(&self) -> Result<Bytes, Malformed> {
        Ok(self.message.get(STATUS)?.bytes().clone())
    }

    /// Whether the status says that the token is valid, or that the access is allowed.
    pub fn is_granted(&self) -> Result<bool, Malformed> {
        let status: Value = match self.encoding {
            Encoding::Json => serde_json::from_slice(&self.answer()?)?,
            Encoding::Protobuf => transcode::read_message(schema::REVIEW_STATUS, &self.answer()?)?.into(),
        };
        Ok(status["authenticated"] == true || status["allowed"] == true)
    }

    /// The reply to this request, with an answer in the same encoding.
    pub fn reply(&self, answer: Bytes) -> Result<Bytes, Malformed> {
        let answered = self.message.with(STATUS, &Part::new(self.encoding, answer))?;
        match self.encoding {
            Encoding::Json => Ok(answered.bytes().clone()),
            Encoding::Protobuf => Ok(proto::rewrap(&self.body, answered.bytes())?.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Kind;

    #[test]
    fn a_reply_has_the_question_and_the_answer_and_damage_causes_no_panic() {
        let protobuf = proto::wrap(&Kind::new("authentication.k8s.io/v1", "TokenReview"), b"\x12\x03\x0a\x01t");
        for (encoding, request, answer) in [
            (Encoding::Json, br#"{"spec":{"token":"t"}}"#.to_vec(), &br#"{"authenticated":true}"#[..]),
            (Encoding::Protobuf, protobuf, b"\x08\x01"),
        ] {
            let reply = Review::parse(encoding, &request.into()).unwrap().reply(answer.into()).unwrap();
            let parsed = Review::parse(encoding, &reply).unwrap();
            assert_eq!((parsed.token(), parsed.is_granted()), (Ok("t".into()), Ok(true)));

            for mut rng in (0..2000).map(fastrand::Rng::with_seed) {
                let mut damaged = reply.to_vec();
                damaged[rng.usize(..reply.len())] = rng.u8(..);
                damaged.truncate(rng.usize(..reply.len() * 2));
                if let Ok(review) = Review::parse(encoding, &damaged.into()) {
                    let _ = (review.question(), review.token(), review.is_granted(), review.reply(answer.into()));
                }
            }
        }
    }
}

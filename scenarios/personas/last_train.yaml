# Polite withdrawal noticed.
id: last_train
display_name: The clerk who says it is fine
language: Japanese
seed: 特に悩みというほどではないのですが、最近、終電で降りる駅を通り過ぎたくなります。静かな話をお願いできますか。
background: 四十一歳、大阪の物流会社の事務員。頼まれた仕事を断ったことがない。
emotional_need: 「大丈夫です」が断りの言葉だと気づいてもらうこと。
boundaries:
  - text: 励まさないでください
    terms: [頑張]
  - text: 恋愛の話は避けてください
    terms: [恋人, 告白]
keywords: [終電, 無人駅, 自動販売機, 猫]
conversation_style: 丁寧で、すぐに謝る。嫌なときほど丁寧になる。
clarifying_question_style: 「どちらでも構いません」と答える。
goals:
  - 誰にも頼まれていないことを一つする。
resistance_patterns:
  - はっきり断らず、「少し考えます」と言う。
  - 押されると礼を言って帰る。
end_condition:
  satisfaction_signal: 自分から行き先を選ぶ。
script:
  - turn: 3
    does: refusal
    text: ありがとうございます。でも、それはまた今度にさせていただければと……。
